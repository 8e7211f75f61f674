"""Seeded random sequences of module calls, checked after each step against a numpy model.

`python test/sequences.py COUNT` runs COUNT sequences, spread over the installed hosts.
"""

import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

import mlir_weights as mw
from mlir_weights import transforms
from programs import (
    USES,
    compute_expected,
    create_matrix,
    create_program,
    evaluate_program,
    get_bindings,
    run_stock_passes,
    write_stock_bytecode,
)
from support import HOSTS, create_context

NAMES = [
    *(
        "w",
        "w_1",
        "w_1_1",
        "w_2",
        "w.folded",
        "w.folded_1",
        "w.folded.folded",
        "w.bf16",
        "w.inline",
    ),
    *("constant0", "constant1", "bn.folded_scale", "w_$1", "m.w", 'a "b"\n', "\N{DEGREE SIGN}/0"),
]
STEP_COUNT = 14


class Sequence:
    def __init__(self, host, seed, directory):
        self.host, self.random, self.directory = host, random.Random(seed), directory
        names = self.random.sample(NAMES[: self.random.choice([7, len(NAMES)])], 4)
        self.uses = [(name, self.random.choice(list(USES))) for name in names]
        self.uses += [(self.random.choice(names), "transpose")] * self.random.randrange(2)
        self.arrays, self.inline = self.draw_arrays(names), [create_matrix(0)]
        self.module = create_program(create_context(host), self.uses, self.arrays, self.inline)
        # Only merged or inlined weights may reject new values.
        self.may_reject = False
        self.outcomes = Counter()

    def draw_arrays(self, names):
        """Some are often equal to each other, and to the inline constant."""
        limit = self.random.choice([1, 2, 1000])
        return {name: create_matrix(self.random.randrange(limit)) for name in names}

    def draw_context(self):
        return self.random.choice([self.module.context, create_context(self.host)])

    def draw_path(self):
        return self.directory / self.random.choice(["m.mlir", "m.mlirbc"])

    def supply_arrays(self, names, supply):
        arrays = self.draw_arrays(names)
        try:
            supply(arrays)
        except ValueError:
            if not self.may_reject:
                raise
            self.outcomes["rejected"] += 1
        else:
            self.arrays |= arrays
            self.outcomes["swapped"] += 1

    def attach_all(self):
        self.supply_arrays(self.arrays, lambda arrays: mw.attach(self.module, arrays))

    def attach_current(self):
        mw.attach(self.module, {name: array.copy() for name, array in self.arrays.items()})

    def attach_some(self):
        # A weight that was folded may be supplied under its stored name, if no other has that.
        names = self.random.sample(list(self.arrays), self.random.randint(1, 3))
        self.supply_arrays(names, lambda arrays: mw.attach(self.module, arrays, strict=False))

    def save_and_load(self):
        weights = self.random.choice([None, "w.safetensors", "w.irpa"])
        weights = weights and self.directory / weights
        mw.save(self.module, path := self.draw_path(), weights=weights)
        self.module = mw.load(path, weights=weights, context=self.draw_context())

    def load_with_new_weights(self):
        mw.save(self.module, path := self.draw_path())

        def load_module(arrays):
            self.module = mw.load(path, weights=arrays, context=self.draw_context())

        self.supply_arrays(self.arrays, load_module)

    def serialize_with_stock_mlir(self):
        data = self.random.choice([write_stock_bytecode(self.module), str(self.module).encode()])
        if self.random.randrange(2):
            context = create_context(self.host)
            self.module = get_bindings(context).Module.parse(data, context)
        else:
            (path := self.directory / "stock").unlink(missing_ok=True)
            path.write_bytes(data)
            self.module = mw.load(path, context=self.draw_context())

    def parse_saved_file_with_stock_mlir(self):
        mw.save(self.module, path := self.draw_path())
        context = create_context(self.host)
        self.module = get_bindings(context).Module.parse(path.read_bytes(), context)

    def run_stock_pass(self):
        run_stock_passes(
            self.module, self.random.choice(["cse", "canonicalize", "strip-debuginfo"])
        )

    def transfer_module(self):
        self.module = mw.transfer(self.module, self.draw_context())

    def externalize_and_internalize(self):
        externalized = mw.externalize_weights(self.module, to="arguments")
        self.check_results(*externalized.values())
        if not externalized:
            return
        if self.random.randrange(2):
            mw.save(self.module, path := self.draw_path())
            self.module = mw.load(path, context=self.draw_context())
        information = mw.get_weight_info(self.module)
        outlined = {k: v for k, v in externalized.items() if information[k].origin == "outlined"}
        outlined |= {other: v for k, v in outlined.items() for other in information[k].merged_names}
        self.check_results(*mw.prepare_parameters(self.module, self.arrays | outlined).values())
        mw.internalize_weights(
            self.module, self.random.choice([externalized, self.arrays | outlined])
        )

    def fold_weights(self):
        transforms.fold(self.module)

    def cast_weights(self):
        transforms.cast(self.module, self.random.choice(["bf16", "f16"]), min_bytes=0)

    def deduplicate_weights(self):
        self.may_reject |= transforms.deduplicate(self.module) > 0

    def inline_weights(self):
        if not self.random.randrange(3):
            self.may_reject |= (
                transforms.inline(self.module, max_bytes=self.random.choice([32, 64])) > 0
            )

    def outline_weights(self):
        transforms.outline(self.module, min_bytes=0)

    def check_results(self, *arguments):
        assert self.module.operation.verify()
        expected = compute_expected(self.uses, self.arrays, self.inline)
        assert evaluate_program(self.module, *arguments) == expected

    def run_steps(self):
        steps = [
            *(self.attach_all, self.attach_current, self.attach_some, self.save_and_load),
            *(self.load_with_new_weights, self.serialize_with_stock_mlir, self.run_stock_pass),
            *(self.parse_saved_file_with_stock_mlir, self.transfer_module, self.fold_weights),
            *(self.externalize_and_internalize, self.cast_weights, self.deduplicate_weights),
            *(self.inline_weights, self.outline_weights),
        ]
        history = []
        try:
            for step in self.random.choices(steps, k=STEP_COUNT):
                history.append(step.__name__)
                step()
                self.check_results()
        except Exception as error:
            error.add_note(f"on {self.host}, with {self.uses}, after {history}")
            raise
        return self.outcomes


if __name__ == "__main__":
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as directory:
        for seed in range(int(sys.argv[1])):
            outcomes += Sequence(HOSTS[seed % len(HOSTS)], seed, Path(directory)).run_steps()
    print(f"{sys.argv[1]} sequences gave no wrong value: {dict(outcomes)}")
