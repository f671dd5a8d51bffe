"""Backends that harm their process. Each picks its victims by a batch's number of requests."""

import ctypes
import os
import signal
import time
from pathlib import Path

from infercts.harness.cases.machine import Machine
from suite.selftest.backends.right import Right


class Harmful(Right):
    def harm(self, requests):
        raise NotImplementedError

    def sconv_seq_metadata(self, starts, num_reqs, *rest):
        super().sconv_seq_metadata(starts, num_reqs, *rest)
        self.harm(int(starts[: num_reqs + 1].diff().count_nonzero()))


class DiesInEveryWay(Harmful):
    """Its first call is slow, as a build is."""

    built = False

    def harm(self, requests):
        if requests == 8:
            ctypes.string_at(0)
        if requests == 4:  # a sticky error, which this case's own checks do not meet
            Machine.is_broken = lambda _: True
        if requests == 1 and not self.built:
            time.sleep(4.5)
            self.built = True
        if requests == 6:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            ctypes.PyDLL(None).sleep(600)  # with the GIL held
        if requests == 500:
            os.kill(os.getpid(), signal.SIGSTOP)


class KillsTheCard(Harmful):
    def __init__(self):
        if Path("card-is-dead").exists():
            Machine.probe = lambda _: "it has fallen off the bus"

    def harm(self, requests):
        if requests == 8:
            Path("card-is-dead").touch()
            os.abort()


class IsCancelled(Harmful):
    def harm(self, requests):
        if requests == 8:
            os.kill(os.getppid(), signal.SIGTERM)
            time.sleep(600)


class WrongOnCard6(Right):
    def sconv_seq_metadata(self, *arguments):
        if os.environ["CUDA_VISIBLE_DEVICES"] != "6":
            super().sconv_seq_metadata(*arguments)


class CrashesOverSsh(Harmful):
    switches = ("SWITCH",)

    def harm(self, requests):
        if requests == 8 and os.environ.get("SSH_CONNECTION"):
            os.abort()


class OnlyMetadata:
    sconv_seq_metadata = Right().sconv_seq_metadata
