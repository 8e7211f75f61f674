"""Device tensors reach the host one at a time."""

import pytest

from support import run_python

SCRIPT = """
    import threading, time, torch
    state = {f"w{i}": torch.full((8192, 4096), i + 0.0, device="cuda") for i in range(32)}
    context = create_context("jaxlib.mlir")
    mw.view(state["w0"][:64])  # This allocates the pinned buffer.
    samples = [read_status_mib("RssAnon")]

    def sample_memory():
        while True:
            samples.append(read_status_mib("RssAnon"))
            time.sleep(0.001)

    threading.Thread(target=sample_memory, daemon=True).start()
    if sys.argv[1] == "resources":
        last = mw.view(mw.resources(state, dtype="bf16", context=context)["w31"])
    else:
        mw.save_checkpoint(state, "w.safetensors")
        last = mw.open_checkpoint("w.safetensors")["w31"]
    print(max(samples) - samples[0], last.numpy()[-1, -1])
"""


@pytest.mark.parametrize(("call", "result_mib"), [("resources", 2048), ("save_checkpoint", 0)])
def test_4_gib_of_f32_needs_room_for_the_result_and_one_tensor(call, result_mib, tmp_path):
    peak_mib, last_value = map(float, run_python(SCRIPT, call, cwd=tmp_path).split())
    print(f"{call}: {peak_mib:.0f} MiB")
    assert last_value == 31
    assert result_mib < peak_mib < result_mib + 200
