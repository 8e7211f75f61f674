"""The lifetime contract: memory is released exactly once, with its last reference."""

import gc
import itertools
import mmap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mlir_weights as mw
from mlir_weights import transforms
from support import (
    HOSTS,
    ReleaseCounter,
    append_blobs,
    assert_same,
    bf16,
    create_attribute_module,
    create_context,
    create_module,
    get_printed_blobs,
    parse_resource,
    run_python,
)


def test_every_teardown_order_releases_once(bindings):
    for order in itertools.permutations(["array", "attribute", "view", "module", "context"]):
        counter = ReleaseCounter()
        references = {"context": bindings.Context(), "array": counter.create_array()}
        references["attribute"] = mw.resource(
            references["array"], "w", context=references["context"]
        )
        references["view"] = mw.view(references["attribute"]).numpy()
        references["module"] = create_attribute_module(
            bindings, references["context"], w=references["attribute"]
        )
        for name in order:
            assert counter.releases == 0, order
            if "view" in references:
                assert_same(references["view"], bf16([1, 2, 3, 4]))
            del references[name]
        assert counter.releases == 1, order


def test_view_of_borrowed_resource_does_not_retain_context(bindings):
    viewed, other, context = ReleaseCounter(), ReleaseCounter(), bindings.Context()
    view = mw.view(mw.resource(viewed.create_array(), "kept", context=context))
    mw.resource(other.create_array(), "other", context=context)
    del context
    assert (viewed.count, other.count) == (0, 1)
    del view
    assert viewed.count == 1


def test_view_of_context_owned_bytes_retains_context(bindings):
    counter, source = ReleaseCounter(), np.arange(100_000, dtype=np.float32)
    with bindings.Context():
        mw.resource(counter.create_array(), "sentinel")
        attributes = [parse_resource(bindings, "tensor<100000xf32>", source), mw.dense(source)]
        arrays = [np.from_dlpack(mw.view(each)) for each in attributes]
    del attributes
    gc.collect()
    assert [array.tolist() for array in arrays] == [source.tolist()] * 2
    del arrays
    assert counter.count == 1


def test_resource_on_context_owned_bytes_creates_no_cycle(bindings):
    counter = ReleaseCounter()
    with bindings.Context():
        mw.resource(counter.create_array(), "sentinel")
        mw.resource(mw.dense(np.float32([1, 2, 3])), "a")
        mw.resource(mw.view(parse_resource(bindings, "tensor<2xf32>", np.ones(2, "f4"))), "b")
        mw.resource(mw.view(mw.dense(np.float32([4, 5, 6]))).numpy()[1:], "c")
    assert counter.count == 1


@pytest.mark.parametrize(
    "options", [{"alignment": 3}, {"dtype": "f32", "copy": False}, {"type": "tensor<9xbf16>"}]
)
def test_failed_resource_call_releases_source(ir, options):
    counter = ReleaseCounter()
    options = {k: ir.Type.parse(v) if k == "type" else v for k, v in options.items()}
    with pytest.raises(ValueError):
        mw.resource(counter.create_array(), "w", **options)
    assert counter.count == 1


def test_failed_resources_call_releases_sources(ir):
    counter = ReleaseCounter()
    with pytest.raises(TypeError, match="'bad'"):
        mw.resources({"good": counter.create_array(), "bad": None})
    assert counter.count == 1


def test_copy_does_not_retain_source(ir):
    counter = ReleaseCounter()
    attributes = [
        mw.dense(counter.create_array()),
        mw.resource(counter.create_array(), "w", copy=True),
    ]
    assert counter.count == len(attributes)


def test_capsule_is_released_once_with_the_context(bindings):
    counter, context = ReleaseCounter(), bindings.Context()
    mw.resource(counter.create_array(dtype=np.float32).__dlpack__(), "w", context=context)
    assert counter.count == 0
    del context
    assert counter.count == 1


def test_source_cannot_be_freed_under_its_attribute(ir):
    array, data, mapping = np.ones(4), bytearray(8), mmap.mmap(-1, 8)
    mw.resources({"a": array[1:], "b": data, "c": np.ndarray(8, np.uint8, mapping)})
    with pytest.raises(ValueError, match="cannot resize"):
        array.resize(1_000_000, refcheck=False)
    with pytest.raises(BufferError):
        data.clear()
    with pytest.raises(BufferError):
        mapping.close()


def test_context_can_be_destroyed_on_another_thread(bindings):
    counter, contexts = ReleaseCounter(), [bindings.Context()]
    mw.resource(counter.create_array(), "w", context=contexts[0])
    thread = threading.Thread(target=contexts.clear)
    thread.start()
    thread.join()
    assert counter.count == 1


def test_deleter_may_run_without_the_gil():
    import ctypes

    counter = ReleaseCounter()
    capsule = mw.view(counter.create_array()).__dlpack__()
    api = ctypes.PyDLL(None)
    api.PyCapsule_GetPointer.restype = ctypes.c_void_p
    managed = api.PyCapsule_GetPointer(ctypes.py_object(capsule), b"dltensor")
    api.PyCapsule_SetName(ctypes.py_object(capsule), b"used_dltensor")
    deleter = ctypes.c_void_p.from_address(managed + 56)
    # A native thread, which has no Python thread state.
    libc, thread = ctypes.CDLL(None), ctypes.c_ulong()
    libc.pthread_create(ctypes.byref(thread), None, deleter, ctypes.c_void_p(managed))
    libc.pthread_join(thread, None)
    assert counter.count == 1


@pytest.mark.parametrize("shared", [True, False])
def test_concurrent_resource_creation(bindings, host, shared):
    shared_context = create_context(host)

    def create_resources(number):
        context = shared_context if shared else create_context(host)
        for i in range(100):
            source = np.full(100_000 if i % 10 == 0 else 3, number * 16 + i % 16, np.float32)
            attribute = mw.resource(source, "w", dtype="bf16" if i % 2 else None, context=context)
            assert_same(mw.convert(attribute, "f32"), source)
        module = create_module(bindings, {f"t{number}": bf16([number])}, context)
        return get_printed_blobs(module)[f"t{number}"]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(create_resources, range(8))) == [bf16([i]).tobytes() for i in range(8)]


@pytest.mark.parametrize(
    "epilogue",
    [
        "",
        "import builtins; builtins.kept = attribute, view, view.__dlpack__()",
        "cycle = [attribute, view]; cycle.append(cycle)",
        "import ctypes; ctypes.pythonapi.Py_IncRef(ctypes.py_object(context))",
        """
        import threading, time
        def create_resources():
            while True:
                mw.resource(np.ones(1 << 18), "w", dtype="bf16", context=context, copy=True)
        threading.Thread(target=create_resources, daemon=True).start()
        time.sleep(0.05)
        """,
    ],
    ids=["global", "builtins", "cycle", "leaked", "daemon thread"],
)
def test_exit_with_a_live_resource(host, epilogue):
    code = f"""
        context = create_context({host!r})
        attribute = mw.resource(bf16([1, 2]), "w", context=context)
        view = mw.view(attribute)
        print(view.shape)
        {epilogue}
    """
    assert run_python(code) == "(2,)\n"


CALLS = {
    "weights": lambda module, path: dict(mw.weights(module)),
    "attach": lambda module, path: mw.attach(module, dict.fromkeys("vw", np.zeros(4, np.float32))),
    "save": lambda module, path: mw.save(module, path, weights=path.with_name("w")),
    "load": lambda module, path: (mw.save(module, path), mw.load(path, context=module.context)),
    "transfer": lambda module, path: mw.transfer(module, module.context),
    "inline": lambda module, path: transforms.inline(module),
    "outline": lambda module, path: transforms.outline(module, min_bytes=0),
    "deduplicate": lambda module, path: transforms.deduplicate(module),
    "cast": lambda module, path: transforms.cast(module, "bf16", min_bytes=0),
    "fold": lambda module, path: transforms.fold(module),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("file", ["m.mlir", "m.mlirbc"])
def test_module_calls_create_no_reference_cycle(bindings, host, tmp_path, name, file):
    text = """func.func @main() -> tensor<4xf16>
        attributes {t.w = [dense_resource<v> : tensor<4xf32>]} {
      %w = arith.constant dense_resource<w> : tensor<4xf32>
      %d = arith.constant dense<[1, 2]> : tensor<2xi32>
      %0 = arith.truncf %w : tensor<4xf32> to tensor<4xf16>
      return %0 : tensor<4xf16>
    }"""
    counter, ones = ReleaseCounter(), np.ones(4, np.float32)
    module = bindings.Module.parse(append_blobs(text, w=ones, v=ones), create_context(host))
    mw.resource(counter.create_array(), "sentinel", context=module.context)
    gc.disable()
    try:
        CALLS[name](module, tmp_path / file)
        del module
        assert counter.releases == 1
    finally:
        gc.enable()


def test_saving_does_not_make_the_context_own_user_memory(host, bindings, tmp_path):
    counter = ReleaseCounter()
    module = create_module(bindings, {"w": bf16([0] * 4), "v": bf16([0, 0])}, create_context(host))
    mw.attach(module, {"w": counter.create_array(), "v": (unchanged := bf16([1, 2]))})
    mw.save(module, tmp_path / "m.mlirbc")
    mw.attach(module, {"w": bf16([5, 6, 7, 8]), "v": unchanged})
    module = mw.transfer(module, create_context(host))
    assert counter.count == 1
    assert_same(mw.weights(module)["w"], bf16([5, 6, 7, 8]))


def test_view_of_dense_outlives_a_transient_scope():
    context, expected = create_context(HOSTS[0]), np.arange(1 << 18, dtype=np.float32)
    # Hosts up to MLIR 22 have no such scope.
    with context.transient_scope() if hasattr(context, "transient_scope") else context:
        tensor = mw.view(mw.dense(expected, context=context))
    assert_same(tensor, expected)
