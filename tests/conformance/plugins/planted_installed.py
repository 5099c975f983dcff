"""Backends for the tests of the command itself."""

import faulthandler
import os
import threading

from planted_arithmetic import ATenthOfAPercentOff
from planted_base import Right
from planted_memory import BorrowsItsInputNatively, LoadsAWholeLastTile

import qbackends


class Chatty(Right):
    name = "chatty"

    def matmul(self, x):
        os.write(1, b'{"answer": "\x01 not the protocol"}\n')
        return self.product(x)


class Crashes(Right):
    name = "crashes"

    def matmul(self, x):
        faulthandler._sigsegv()


class Hangs(Right):
    name = "hangs"

    def matmul(self, x):
        threading.Event().wait()


class Slips(Right):
    name = "slips"

    def matmul(self, x):
        return self.product(x.no_such_thing)


class Declines(Right):
    name = "declines"

    @classmethod
    def decline(cls, spec):
        return "it needs an abacus; fit one"


class Interpreted(Right):
    name = "interpreted"
    interpreted = True

    @classmethod
    def compile_targets(cls):
        return ["sm_80"]

    @classmethod
    def compile_for(cls, target, full):
        yield f"TRITON_INTERPRET is {os.environ.get('TRITON_INTERPRET')}"


@qbackends.hookimpl
def qbackends_quant_linears():
    native = [BorrowsItsInputNatively, LoadsAWholeLastTile]
    return [
        Right,
        ATenthOfAPercentOff,
        Chatty,
        Crashes,
        Hangs,
        Slips,
        Declines,
        Interpreted,
        *native,
    ]
