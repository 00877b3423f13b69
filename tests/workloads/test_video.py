import pytest
import torch
from PIL import Image

from scalelab.errors import BadInput
from scalelab.workloads.video.clips import MOTIONS, FrameFolders, MovingImages
from scalelab.workloads.video.i3d import flow_i3d
from scalelab.workloads.video.pipeline import FlowClassifier, Video
from scalelab.workloads.video.raft import Savings, load_raft


def video(raft="small", iterations=3):
    return Video("fashion-mnist", None, 2, 128, raft, "random", iterations)


def count(model):
    return sum(weight.numel() for weight in model.parameters())


def test_the_networks_have_the_published_sizes():
    assert count(flow_i3d(100)) == 12_367_812
    assert count(load_raft("large", "random")) == 5_257_536


def test_the_recipe_is_torchvisions_last_flow_of_each_pair():
    clips, _ = video().first_clips(2)
    frames = clips[1] / 127.5 - 1
    expected = load_raft("small", "random")(frames[:-1], frames[1:], 3)[-1]
    torch.testing.assert_close(video().flow()(clips)[1].transpose(0, 1), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("raft", ["small", "large"])
@pytest.mark.parametrize(
    "savings",
    [
        Savings(),
        Savings(channels_last=True, upsample_once=True, encode_once=True),
        Savings(aligned=True),
        Savings(channels_last=True, merged_gates=True, aligned=True, half_correlations=True),
    ],
)
def test_float32_savings_leave_the_flow_as_it_was(raft, savings):
    error = video(raft).flow_error("cpu", **vars(savings))
    assert error["flow_px"] > 0.1
    assert error["worst_flow_error_px"] < 1e-3


def test_the_rewritten_update_block_has_fewer_convolutions_and_all_are_aligned():
    flow, widths = video("large", 1).flow(Savings(merged_gates=True, aligned=True)), []
    for layer in flow.raft.update_block.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.register_forward_hook(lambda _, x, y: widths.append((x[0].shape[1], y.shape[1])))
    flow(video().first_clips(1)[0])
    assert widths.count((256, 256)) == 2  # both gates at once
    assert widths.count((128, 384)) == 2  # the context, for each GRU
    assert {width % 8 for pair in widths for width in pair} == {0}


@pytest.mark.parametrize("shape", [(2, 2, 8, 64, 64), (2, 2, 3, 67, 50)])
def test_the_rewritten_i3d_has_the_same_scores_and_gradients(shape):
    def outcome(savings):
        torch.manual_seed(0)
        model = FlowClassifier(savings).double()
        scores = model.i3d(torch.randn(shape, dtype=torch.float64))
        scores.square().sum().backward()
        return scores, [weight.grad for weight in model.parameters()]

    rewritten = Savings(i3d_channels_last=True, i3d_folded_stem=True, i3d_pools_by_axis=True)
    torch.testing.assert_close(outcome(rewritten), outcome(None), rtol=1e-5, atol=1e-5)


def test_savings_skip_the_work_that_they_name():
    def work(savings):
        flow, calls = video("large").flow(savings), {"frames": 0, "upsamplings": 0}
        flow.raft.feature_encoder.register_forward_hook(lambda _, x, __: calls.update(frames=len(x[0])))
        flow.raft.mask_predictor.register_forward_hook(lambda *_: calls.update(upsamplings=calls["upsamplings"] + 1))
        flow(video().first_clips(1)[0])
        return calls

    assert work(None) == {"frames": 4, "upsamplings": 3}
    assert work(Savings(upsample_once=True, encode_once=True)) == {"frames": 3, "upsamplings": 1}


@pytest.mark.gpu
def test_a_graph_follows_new_input_and_float16_stays_close():
    clips = video().first_clips(2)[0].cuda()
    recipe, tuned = video("large", 12).flow().cuda(), video("large", 12).flow(Savings(*[True] * 6)).cuda()
    first, second = tuned(clips[:1]), tuned(clips[1:])
    assert (torch.cat([first, second]) - recipe(clips)).norm(dim=1).mean() < 0.1 * (first - second).norm(dim=1).mean()


def test_training_leaves_raft_frozen():
    model = video("large", 1).pipeline().model().train()
    before = {name: value.clone() for name, value in model[0].state_dict().items()}
    model(video().first_clips(1)[0]).sum().backward()
    torch.testing.assert_close(model[0].state_dict(), before)
    assert all(weight.grad is None for weight in model[0].parameters())
    assert all(weight.grad is not None for weight in model[1].parameters())


def test_the_cache_holds_the_recipes_flow():
    flows, labels = video().cached_flow(2, "cpu").data().tensors
    clips, expected = video().first_clips(2)
    torch.testing.assert_close(flows.float(), video().flow()(clips), atol=0.01, rtol=0.001)
    assert labels.tolist() == expected.tolist()


def test_a_clip_moves_as_its_label_says():
    clip, label = MovingImages("fashion-mnist", 3, 128)[72]
    right, down = MOTIONS[label]
    assert clip.float().std() > 10
    assert torch.equal(clip[1, :, 40:80, 40:80], clip[2, :, 40 + down : 80 + down, 40 + right : 80 + right])


@pytest.mark.parametrize("clip_folders", [("run/a", "walk/b"), ("a", "b")])
def test_folders_of_frames_are_read_in_counting_order(tmp_path, clip_folders):
    for folder in clip_folders:
        (tmp_path / folder).mkdir(parents=True)
        for number in (1, 2, 10):
            Image.new("L", (200, 150), number).save(tmp_path / folder / f"frame{number}.png")
    clip, label = FrameFolders(str(tmp_path), 3, 128)[1]
    assert (clip.shape, label, clip[:, 0, 0, 0].tolist()) == ((3, 3, 128, 128), 1, [1, 2, 10])
    with pytest.raises(BadInput, match="the longest has 3"):
        FrameFolders(str(tmp_path), 4, 128)


def test_weights_come_from_a_file_or_fail_clearly(tmp_path):
    state = {name: value + 1 for name, value in load_raft("small", "random").state_dict().items()}
    torch.save(state, tmp_path / "raft.pt")
    torch.testing.assert_close(load_raft("small", str(tmp_path / "raft.pt")).state_dict(), state)
    with pytest.raises(BadInput, match="could not be loaded into raft_large"):
        load_raft("large", str(tmp_path / "raft.pt"))
