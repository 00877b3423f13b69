"""What a diagnosis says of other programs."""

from types import SimpleNamespace

from scalelab.harness import load


def test_the_busiest_programs_of_several_nodes_are_named_once(monkeypatch):
    said = []
    monkeypatch.setattr(load, "warn", said.append)
    monkeypatch.setattr(load.Load, "_others_s", lambda _: {0: (0, 2)})
    seen = [(0.5, "indexer", 7), (0.5, "indexer", 7), (0.9, "backup", 8)]
    assert load.Load(SimpleNamespace(inboxes={}, gather=lambda _: seen)).disturbs([load.Stretch(1.4, 2, 1)], 2)
    assert "1.4 CPU cores: backup (process 8), indexer (process 7)." in said[0]
