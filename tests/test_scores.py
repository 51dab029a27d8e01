"""Context may choose the class, but a score is as trustworthy as the frame's own."""

import pytest
import torch
from PIL import Image
from test_cfa import smooth, weak_classifier
from tiny import calibrated, clean, pictures


@pytest.mark.parametrize("classes", [2, 10, 1000])
@pytest.mark.parametrize("seed", range(2))
def test_no_score_passes_the_frames_own_and_a_kept_answer_keeps_its_scores(classes, seed):
    torch.manual_seed(seed)
    logits = weak_classifier(torch.randint(classes, (15,)).repeat_interleave(20), classes)
    own, said = logits.softmax(1), smooth(logits)[0].exp()
    kept = said.argmax(1) == own.argmax(1)
    assert not kept.all() and kept[own.amax(1) > 0.9].all()
    assert (said.amax(1) <= own.amax(1) + 1e-6).all()
    torch.testing.assert_close(said[kept], own[kept])
    torch.testing.assert_close(said.sum(1), torch.ones(300))


@pytest.mark.parametrize("noise", [0, 0.02])
@pytest.mark.parametrize("classes", [10, 1000])
def test_repeats_of_one_picture_are_one_piece_of_evidence(classes, noise):
    lens, later = 3 * torch.randn(1, classes), 2 * torch.randn(100, classes)
    once = smooth(torch.cat([lens, later]))[0][-100:]
    often = smooth(torch.cat([lens, lens + noise * torch.randn(255, classes), later]))[0][-100:]
    assert torch.equal(often, once)


def test_a_repeat_gets_the_answer_that_the_picture_first_got():
    logits = weak_classifier(torch.randint(50, (15,)).repeat_interleave(20))
    said = smooth(logits.repeat_interleave(3, 0))[0].argmax(1).view(-1, 3)
    assert (said == smooth(logits)[0].argmax(1)[:, None]).all()


@pytest.mark.parametrize("mode", ["adapt", "frozen"])
@pytest.mark.parametrize("colour", ["black", "white", "blue"])
def test_blank_frames_change_no_later_answer(colour, mode):
    plain, interrupted, images = calibrated(), calibrated(), pictures(clean(32, 5))
    plain.mode = interrupted.mode = mode
    interrupted.predict([Image.new("RGB", (32, 32), colour)] * 48)
    assert interrupted.predict(images) == plain.predict(images)


def test_a_result_carries_the_frames_own_answer():
    images, model, alone = pictures(clean(64, 5)), calibrated(cfa="window"), calibrated(cfa="off")
    model.mode = alone.mode = "frozen"
    results, expected = model.predict(images), alone.predict(images)
    assert [(r.frame_label, r.frame_label_id) for r in results] == [(r.label, r.label_id) for r in expected]
    assert [r.frame_score for r in results] == pytest.approx([r.score for r in expected])
    assert [r.score for r in results] != [r.frame_score for r in results]
    assert all((r.frame_label_id, r.frame_score) == (r.label_id, r.score) for r in expected)
