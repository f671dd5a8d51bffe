"""Runs an `infercts` command in this process, which is quicker than starting one."""

import gc
import io
import json
import signal
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest import mock

import pytest

from infercts.cli.start import main


class Done(NamedTuple):
    status: int
    out: str
    err: str


def infercts(*arguments):
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in "oe")
    with (
        mock.patch.object(sys, "argv", ["infercts", *map(str, arguments)]),
        # A command changes these for its whole process.
        mock.patch.object(gc, "set_threshold"),
        mock.patch.object(signal, "signal"),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as stop,
    ):
        main()
    return Done(stop.value.code, *(stream.buffer.getvalue().decode() for stream in (out, err)))


def json_of(*arguments):
    done = infercts(*arguments)
    assert done.status == 0, done.err
    return json.loads(done.out)
