from collections import Counter

from sequences import Sequence


def test_random_sequences_match_the_numpy_model(host, tmp_path):
    outcomes = sum((Sequence(host, seed, tmp_path).run_steps() for seed in range(25)), Counter())
    assert outcomes["swapped"] > 2 * outcomes["rejected"]
