"""What a diagnosis says of other programs."""

from types import SimpleNamespace

from scalelab.harness.load import Load


def test_the_busiest_programs_of_several_nodes_are_named_once(monkeypatch):
    own, over_the_wire = [(0.5, "indexer", 7)], [[0.5, "indexer", 7], [0.9, "backup", 8]]
    said = []
    load = Load(SimpleNamespace(call_all=lambda _: [own, over_the_wire]), said.append)
    monkeypatch.setattr(load, "cores", lambda *_: 1.4)
    load.stretches.append((1.0, 1.4, 2))
    assert load.disturbs(0, 2)
    assert "1.4 CPU cores: backup (process 8), indexer (process 7)." in said[0]
