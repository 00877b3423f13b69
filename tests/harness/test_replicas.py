"""The experiments on nn.DataParallel, with its copies between cards left out."""

import torch
from transformers.modeling_outputs import SequenceClassifierOutput

from scalelab.harness.inside import replicas


class Classifier(torch.nn.Linear):
    def forward(self, x):
        return SequenceClassifierOutput(logits=super().forward(x))


class TwoShards(torch.nn.DataParallel):
    def scatter(self, inputs, kwargs, device_ids):
        return [(shard,) for shard in inputs[0].chunk(len(device_ids))], [{}] * len(device_ids)

    def gather(self, outputs, output_device):
        return outputs


def test_a_shard_that_does_not_run_stands_in_with_the_same_kind_of_output():
    parallel = TwoShards(Classifier(3, 2))
    parallel.module.cpu()
    parallel.device_ids, parallel.output_device = [0, 0], 0
    with replicas.bare(1, skip_reasons := []):
        ran, stand_in = parallel(torch.randn(4, 3))
    assert type(stand_in) is SequenceClassifierOutput and not skip_reasons
    assert ran.logits.requires_grad and not stand_in.logits.requires_grad and not stand_in["logits"].requires_grad
