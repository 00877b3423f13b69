"""The one channel carries records, and nothing that could run code."""

import socket
from collections import OrderedDict
from contextlib import closing

import pytest

from scalelab.harness import cluster
from scalelab.harness.connection import Connection, tell
from scalelab.harness.messages import HARDWARE, Block, BlockReport, Joins, Note, Reply
from scalelab.harness.program import understand
from scalelab.sandbox.guard import Permissions


@pytest.mark.parametrize(
    ("message", "arrives"),
    [
        (Block(3), True),
        (Reply(BlockReport([("load", 0.5)])), True),
        ((HARDWARE, ()), True),
        (OrderedDict(), False),
        (cluster.assist, False),
    ],
)
def test_only_records_arrive(message, arrives):
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        closing(Connection(socket.create_connection(server.getsockname()))) as sender,
        closing(Connection(server.accept()[0])) as receiver,
    ):
        sender.send(message)
        assert receiver.receive() == (message if arrives else None)


def test_a_note_is_there_once_it_is_told_and_needs_the_token():
    with closing(cluster.Cluster(understand(__file__, [], False), Permissions([], []))) as machines:
        inbox = machines.inboxes[7] = cluster.Inbox()
        address = machines.address._replace(launch=7)
        tell(address._replace(token="x" * len(address.token)), Note.RAISED)
        tell(address, Joins(0, 2))
        assert inbox.notes == [Joins(0, 2)]
