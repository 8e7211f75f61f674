"""The command on a terminal and under signals. test/lit/command checks what it prints."""

import os
import pty
import signal
import subprocess
import sys

import numpy as np
import pytest

import mlir_weights as mw


@pytest.fixture
def command(tmp_path):
    mw.save_checkpoint({"w": np.ones(1 << 20)}, tmp_path / "w.safetensors")
    return [sys.executable, "-m", "mlir_weights", "import", tmp_path / "w.safetensors"]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_terminal_shows_progress_until_signal(command, number, status):
    controller, terminal = pty.openpty()
    # The command blocks on its full stdout pipe until the pipe is read.
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal) as process:
        os.close(terminal)
        output = b""
        while b"MiB" not in output:
            output += os.read(controller, 1000)
        process.send_signal(number)
        process.stdout.read()
    os.close(controller)
    assert b"import" in output
    assert process.returncode == status


def test_closed_pipe_prints_no_error(command):
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 141
