import numpy as np
import pytest

import mlir_weights as mw
from support import ReleaseCounter, assert_same, bf16, create_module


def test_donated_dict_is_emptied_and_sources_are_freed(ir):
    counter = ReleaseCounter()
    state = {name: counter.create_array([i, 1], np.float32) for i, name in enumerate("abc")}
    marker = mw.donatable(state)
    attributes = mw.resources(marker, dtype="bf16")
    assert (state, counter.count) == ({}, 3)
    assert_same(mw.view(attributes["c"]), bf16([2, 1]))
    with pytest.raises(ValueError, match="consumed"):
        mw.resources(marker)


def test_donation_does_not_overwrite_shared_memory(ir):
    retained = np.arange(1 << 20, dtype=np.float32)
    mw.resources(mw.donatable({"a": retained, "b": retained[5:]}), dtype="bf16")
    assert_same(retained, np.arange(1 << 20, dtype=np.float32))


def test_only_donated_entry_is_consumed(ir):
    donated, retained = ReleaseCounter(), ReleaseCounter()
    state = {
        "a": mw.donatable(donated.create_array(dtype="f4")),
        "b": retained.create_array(dtype="f4"),
    }
    mw.resources(state, dtype="bf16")
    assert (donated.count, retained.count) == (1, 0)
    with pytest.raises(ValueError, match="consumed"):
        mw.view(state["a"])


def test_donated_list_is_consumed_per_item():
    items = [np.float32([1]), np.float32([2])]
    marked = mw.donatable(items)
    assert_same(mw.convert(marked[0], "bf16"), bf16([1]))
    assert items[0] is None
    assert_same(mw.convert(marked[1], "bf16"), bf16([2]))
    assert items == []


def test_tied_weights_stay_tied(ir):
    state = dict.fromkeys("ab", np.float32([1, 2]))
    attributes = mw.resources(mw.donatable(state), dtype="bf16")
    assert (attributes["a"], state) == (attributes["b"], {})


def test_invalid_entry_consumes_nothing(ir):
    state = {"a": np.float32([1]), "b": "text"}
    with pytest.raises(TypeError, match="'b'"):
        mw.resources(mw.donatable(state), dtype="bf16")
    assert_same(state["a"], np.float32([1]))


def test_partial_failure_restores_consumed_entries(ir):
    state = {"a": np.float32([1, 2]), "b": np.float32([300]), "c": np.float32([3])}
    with pytest.raises(ValueError, match="300"):
        mw.resources(mw.donatable(state), dtype="i8")
    values = {name: np.asarray(each).tolist() for name, each in state.items()}
    assert values == {"a": [1, 2], "b": [300], "c": [3]}


def test_immutable_container_raises_type_error():
    with pytest.raises(TypeError, match="tuple cannot be emptied"):
        mw.donatable((bf16([1]),))


def test_attach_empties_a_donated_dict(ir):
    module, state = create_module(ir, {"w": bf16([1, 2])}), {"w": np.float32([3, 4])}
    with pytest.raises(ValueError, match="convert=True"):
        mw.attach(module, mw.donatable(state))
    assert list(state) == ["w"]
    mw.attach(module, mw.donatable(state), convert=True)
    assert state == {}
    assert_same(mw.weights(module)["w"], bf16([3, 4]))
