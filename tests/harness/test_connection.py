"""The one channel carries records, and nothing that could run code."""

import socket
from collections import OrderedDict
from contextlib import closing
from enum import StrEnum

import numpy as np
import pytest

from scalelab.harness import cluster
from scalelab.harness.connection import Connection, tell
from scalelab.harness.messages import HARDWARE, Block, BlockReport, Joins, Note, Reply
from scalelab.harness.program import understand
from scalelab.sandbox.guard import Permissions


def passed_on(message):
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        closing(Connection(socket.create_connection(server.getsockname()))) as sender,
        closing(Connection(server.accept()[0])) as receiver,
    ):
        sender.send(message)
        return receiver.receive()


@pytest.mark.parametrize("message", [Block(3), Reply(BlockReport([("load", 0.5)])), (HARDWARE, ()), Note.RAISED])
def test_records_arrive(message):
    assert passed_on(message) == message


def test_a_name_of_the_scripts_own_class_arrives_as_text():
    names = passed_on([np.str_("head"), StrEnum("Task", "depth").depth])
    assert names == ["head", "depth"] and set(map(type, names)) == {str}


@pytest.mark.parametrize("message", [OrderedDict(), cluster.assist, print])
def test_anything_else_is_refused_by_name(message):
    with pytest.raises(RuntimeError, match="none of scalelab's records"):
        passed_on(message)


def test_a_note_is_there_once_it_is_told_and_needs_the_token():
    with closing(cluster.Cluster(understand(__file__, [], False), Permissions([], []))) as machines:
        inbox = machines.inboxes[7] = cluster.Inbox()
        address = machines.address._replace(launch=7)
        tell(address._replace(token="x" * len(address.token)), Note.RAISED)
        tell(address, Joins(0, 2))
        assert inbox.notes == [Joins(0, 2)]
