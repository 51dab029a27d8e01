"""A correction that the package has never heard of needs one line in `CORRECTIONS`, and no other change."""

import copy
from functools import partial

import pytest
import torch
from tiny import base, calibrated, clean, logits_of, mixed, snapshot, tensors_of, tinted, trained

from hf_swiftta import SwiTTAWrapper
from hf_swiftta.corrections import CORRECTIONS, Correction
from hf_swiftta.models.edits import Pixels
from hf_swiftta.statistics import track


class ColourCast(Correction):
    """Takes a domain's mean colour, less that of clean images, from each pixel."""

    name = "colour_cast"
    acts_on_pixels = True

    def observe(self, taps, inputs):
        return lambda _: {"colour": inputs["pixel_values"].float().mean((2, 3))}

    def source_shapes(self):
        return {"colour": (self.network.channels,)}

    def start(self, source):
        return {"cast": torch.zeros_like(source["colour"])}

    def update(self, source, state, update):
        return {"cast": track(state["cast"], update.earlier, update.measured["colour"] - source["colour"], 0.99)}

    def apply(self, taps, source, rows, inputs):
        return {**inputs, "pixel_values": without(rows["cast"], inputs["pixel_values"])}

    def fold(self, source, state):
        return [Pixels(partial(without, state["cast"]), "takes a colour cast away", "colour_cast")]


def without(cast, pixels):
    return pixels - cast[..., None, None].to(pixels.dtype)


@pytest.fixture(autouse=True)
def _listed():
    CORRECTIONS.append(ColourCast)
    yield
    CORRECTIONS.remove(ColourCast)


def cast_of(*batches):
    return torch.cat(batches).mean((0, 2, 3)) - clean(100).mean((0, 2, 3))


def test_it_learns_and_is_applied():
    model = calibrated(router="single", equaliser=False, norm_statistics=False, recentre=False)
    model(tinted(1))
    model(tinted(8, 1)), model(tinted(8, 2))
    wanted = logits_of(model.model, without(cast_of(tinted(8, 1), tinted(8, 2)), x := tinted(4, 3)))
    torch.testing.assert_close(model(x).frame_logits, wanted, atol=1e-4, rtol=0)
    assert (logits_of(model.model, x) - wanted).abs().max() > 0.1


def test_it_merges():
    north = calibrated(router="single")
    north(tinted(1))
    south = copy.deepcopy(north)
    north(tinted(4, 1)), south(tinted(12, 2))
    assert north.merge(south) == {1: 1}
    torch.testing.assert_close(tensors_of(north, 1)["colour_cast.cast"], cast_of(tinted(4, 1), tinted(12, 2)))


@pytest.mark.parametrize("kind", ["vit", "segformer", "resnet"])
def test_it_saves_loads_and_exports_beside_the_other_corrections(kind, tmp_path):
    model, x = trained(kind), mixed(6, 9)
    model.save_pretrained(tmp_path)
    loaded = SwiTTAWrapper.from_pretrained(tmp_path, base_model=base(kind))
    assert torch.equal(loaded(mixed(18, 8)).logits, model(mixed(18, 8)).logits) and snapshot(loaded) == snapshot(model)

    with model.frozen():
        out = model(x)
    tinteds = int(out.expert_ids[1])
    assert tensors_of(loaded, tinteds)["colour_cast.cast"].tolist() == pytest.approx([0.4, -0.3, 0.2], abs=0.05)
    torch.testing.assert_close(loaded.export_frozen()(x)[:2], (out.frame_logits, out.expert_ids), atol=1e-4, rtol=0)
    with pytest.warns(UserWarning, match="takes a colour cast away"):
        exported = loaded.export_expert(tinteds)
    torch.testing.assert_close(logits_of(exported, x[1:2]), out.frame_logits[1:2], atol=1e-4, rtol=0)
