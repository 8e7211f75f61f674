"""Mapped files that are overwritten, touched, inherited by a child, or very many."""

import ctypes
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import mlir_weights as mw
from checkpoint_support import create_external_tensor, linux_only, save_onnx
from mlir_weights import _native
from support import HOSTS, assert_same, create_random_array, run_python

VALUES = create_random_array("i32", (100_000,))


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "model.safetensors"
    mw.save_checkpoint({"w": VALUES}, path)
    os.utime(path, (1, 1))
    return path


def copy_over(path):
    mw.save_checkpoint({"w": ~VALUES}, path.with_name("other"))
    subprocess.run(["cp", path.with_name("other"), path], check=True)


def write_in_place(path):
    with path.open("r+b") as file:
        file.write(bytes(200_000))


OVERWRITES = [copy_over, write_in_place, lambda path: os.truncate(path, 0)]


@linux_only
@pytest.mark.parametrize("overwrite", OVERWRITES)
def test_overwritten_file_keeps_its_values(ir, path, overwrite):
    module, opened = mw.import_checkpoint(path), mw.open_checkpoint(path)
    text, array, old_bytes = str(module), opened["w"].numpy(), path.read_bytes()
    overwrite(path)
    assert path.read_bytes() != old_bytes
    assert str(module) == text
    assert_same(array, VALUES)
    assert_same(mw.weights(module)["w"], VALUES)
    assert set(os.listdir(path.parent)) <= {path.name, "other"}


@linux_only
def test_reopened_file_has_new_values_and_new_lease(path):
    first = mw.open_checkpoint(path)
    copy_over(path)
    second = mw.open_checkpoint(path)
    path.write_bytes(b"")
    assert_same(first["w"], VALUES)
    assert_same(second["w"], ~VALUES)


@linux_only
def test_overwrite_keeps_pages_modified_through_one_mapping(path):
    modified, unmodified = mw.open_checkpoint(path)["w"], mw.open_checkpoint(path)["w"]
    # As torch does when it writes to `tensor.torch(copy=False)`.
    ctypes.memset(modified.data_ptr + 40_000, 0, 40_000)
    path.write_bytes(b"")
    expected = VALUES.copy()
    expected[10_000:20_000] = 0
    assert_same(modified, expected)
    assert_same(unmodified, VALUES)


@linux_only
def test_utime_leaves_file_readable(path):
    opened = mw.open_checkpoint(path)
    os.utime(path)
    assert_same(opened["w"], VALUES)
    subprocess.run(["touch", path], check=True)
    assert_same(opened["w"], VALUES)


@linux_only
def test_lease_ends_with_last_mapping(path):
    def count_leases():
        return Path("/proc/locks").read_text().count(f":{path.stat().st_ino} ")

    first, second = mw.open_checkpoint(path), mw.open_checkpoint(path)
    assert count_leases() == 1
    del first
    assert count_leases() == 1
    del second
    assert count_leases() == 0


@linux_only
@pytest.mark.parametrize("parent_action", ["keep", "unmap", "exit"])
def test_forked_child_has_its_own_lease(path, parent_action):
    code = """
        import os, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        array = mw.open_checkpoint(sys.argv[1])["w"].numpy()
        expected = array.copy()
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            os.close(writer)
            os.read(reader, 1)
            open(sys.argv[1], "wb").close()
            print("child", np.array_equal(array, expected), flush=True)
            os._exit(0)
        if sys.argv[2] == "unmap":
            array = expected
        if sys.argv[2] != "exit":
            os.close(writer)
            assert os.waitpid(child, 0)[1] == 0 and np.array_equal(array, expected)
    """
    assert run_python(code, path, parent_action) == "child True\n"
    assert path.read_bytes() == b""


@linux_only
def test_overwrite_during_reads_and_forks(path):
    code = """
        import os, threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        from pathlib import Path
        path = Path(sys.argv[1])
        contents = path.read_bytes()
        for _ in range(30):
            tensor = mw.open_checkpoint(path)["w"]
            expected = tensor.numpy().copy()
            writer = threading.Thread(target=os.truncate, args=(path, 0))
            writer.start()
            if (child := os.fork()) == 0:
                while path.stat().st_size:
                    os.sched_yield()
                os._exit(not np.array_equal(tensor.numpy(), expected))
            while writer.is_alive():
                assert np.array_equal(tensor.numpy(), expected)
            assert os.waitpid(child, 0)[1] == 0
            path.write_bytes(contents)
        print("done")
    """
    assert run_python(code, path) == "done\n"


@linux_only
@pytest.mark.unsanitized
def test_lease_installs_no_signal_handler(path):
    code = """
        import re, signal
        def get_handlers():
            return re.findall(r"Sig(?:Cgt|Blk|Ign):.*", open("/proc/self/status").read())
        import threading
        threading.Thread(target=int).start()  # glibc installs a handler for its first thread.
        signal.signal(signal.SIGURG, lambda *_: print("SIGURG"))
        before = get_handlers()
        opened = mw.open_checkpoint(sys.argv[1])
        open(sys.argv[1], "wb").close()
        print(get_handlers() == before, opened["w"].shape)
    """
    assert run_python(code, path) == "True (100000,)\n"


def test_change_is_detected_if_the_copy_fails(path):
    code = """
        import resource
        opened = mw.open_checkpoint(sys.argv[1])
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        open(sys.argv[1], "wb").close()
        try:
            opened["w"]
        except RuntimeError as error:
            print(error)
    """
    assert "was truncated or rewritten" in run_python(code, path)


@pytest.mark.parametrize("overwrite", OVERWRITES)
def test_change_is_detected_without_a_lease(ir, path, overwrite):
    with path.open("ab"):  # No lease is granted while a writer has the file open.
        opened, module = mw.open_checkpoint(path), mw.import_checkpoint(path)
    tensor = opened["w"]
    overwrite(path)
    for call in (
        lambda: opened["w"],
        tensor.numpy,
        tensor.__dlpack__,
        lambda: mw.convert(tensor, "f32"),
        lambda: mw.dense(tensor),
        lambda: mw.weights(module)["w"],
        lambda: mw.save(module, path.with_name("m.mlirbc")),
        lambda: mw.save_checkpoint({"w": tensor}, path.with_name("out")),
    ):
        with pytest.raises(RuntimeError, match="model.safetensors was truncated or rewritten"):
            call()


def test_more_mappings_than_descriptors(tmp_path, path):
    for index in range(1100):
        (tmp_path / str(index)).write_bytes(np.uint16([index, 0]).tobytes())
    save_onnx(tmp_path, *(create_external_tensor(f"w{i}", location=i) for i in range(1100)))
    code = f"""
        import os, resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        module = mw.import_checkpoint("model.safetensors", context=create_context("{HOSTS[0]}"))
        for _ in range(1100):
            mw.attach(module, "model.safetensors")
        opened = mw.open_checkpoint("model.onnx")
        print([t.numpy().view(np.uint16)[0] for t in opened.values()] == list(range(1100)))
        print(len([open(os.devnull) for _ in range(400)]))
        os.truncate("1099", 0)
        try:
            opened["w1099"]
        except RuntimeError:
            print("detected")
    """
    assert run_python(code, cwd=tmp_path) == "True\n400\ndetected\n"


@linux_only
@pytest.mark.unsanitized
def test_mapping_limit_is_named(path):
    limit = int(Path("/proc/sys/vm/max_map_count").read_text())
    if limit > 1 << 21:
        pytest.skip(f"vm.max_map_count is {limit}, too many mappings to create")
    mappings = []
    with path.open("rb") as file, pytest.raises(OSError, match=f"vm.max_map_count is {limit}"):
        mappings.extend(_native.map_file(file.fileno(), str(path)) for _ in range(limit))
    mappings.clear()
    assert_same(mw.open_checkpoint(path)["w"], VALUES)
