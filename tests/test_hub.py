"""The real huggingface_hub client, in fresh processes with empty caches, against a stand-in on loopback."""

import json
from types import SimpleNamespace

import pytest
from hub_client import STORED
from hub_stand_in import Hub, client_environment
from huggingface_hub import ModelCard
from tiny import ROOT, python, saved_base

OWN_CARD = b"---\nlicense: mit\ntags: [docks]\n---\n# Our cameras\n\nWritten by us.\n"


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    scratch, hub = tmp_path_factory.mktemp("hub"), Hub()

    def publish(name, kind, seed=0, ref="main"):
        folder = saved_base(scratch / f"{name}{seed or ''}", kind, seed=seed)
        (folder / "README.md").write_bytes(OWN_CARD)
        return hub.commit(f"org/{name}", {path.name: path.read_bytes() for path in folder.iterdir()}, ref)

    def client(step, home, **more):
        variables = client_environment(hub, scratch / home) | more
        return json.loads(python(ROOT / "tests" / "hub_client.py", step, scratch, **variables).splitlines()[-1])

    commit = publish("vit", "vit")
    publish("segformer", "segformer"), publish("resnet", "resnet"), publish("other-vit", "vit", seed=1)
    publish("vit", "vit", seed=3, ref="old")
    hub.commit("me/vit-bank", {"README.md": OWN_CARD})
    pushed = client("push", "writer")
    pushed["beside its base"] = hub.files("org/segformer")
    publish("segformer", "segformer", seed=2)  # the base moves on, and the bank must stay with its commit
    (scratch / "card.md").write_bytes(hub.files("me/vit-bank")["README.md"])
    pulled, offline = client("pull", "replica"), client("offline", "replica", HF_HUB_OFFLINE="1")
    yield SimpleNamespace(hub=hub, scratch=scratch, commit=commit, pushed=pushed, pulled=pulled, offline=offline)
    hub.shutdown()


@pytest.mark.parametrize("kind", ["vit", "segformer", "resnet"])
def test_a_pulled_bank_predicts_the_same_at_the_size_that_it_learnt(story, kind):
    assert story.pulled[kind] == story.pushed[kind]
    assert len({expert_id for expert_id, _ in story.pulled[kind]}) > 1


@pytest.mark.parametrize("repo", ["me/vit-bank", "me/segformer-bank", "me/from-shell", "me/mirrored"])
def test_a_repository_holds_one_bank_and_nothing_private(story, repo):
    files = story.hub.files(repo)
    listed = json.loads(files["swiftta_config.json"])
    assert set(files) == {"README.md", "swiftta_config.json", listed["tensors"]["name"]}
    assert listed["base"]["origin"]["id"].startswith("org/")
    assert not any(str(story.scratch).encode() in data for data in files.values())


@pytest.mark.parametrize("repo", STORED)
def test_a_stored_bank_is_pushed_in_its_own_format(story, repo):
    files, own = story.hub.files(repo), {path.name: path.read_bytes() for path in STORED[repo].glob("swiftta*")}
    pushed, listed = (json.loads(each.pop("swiftta_config.json")) for each in (files.copy(), own))
    assert pushed["base"].pop("origin")["id"] == "org/stored" and listed["base"].pop("origin")
    assert pushed == listed and own.items() < files.items()


def test_a_push_is_one_commit(story):
    assert (
        len(story.hub.messages) == 11 + len(STORED)
        and "second vit" in story.hub.messages
        and story.pushed["command"] == 0
    )
    assert json.loads(story.hub.files("me/vit-bank")["swiftta_config.json"])["base"]["origin"]["commit"] == story.commit


def test_private_revision_subfolder_cache_and_pull_request(story):
    assert story.pulled["private"] == story.pulled["local files"] == story.pushed["segformer"]
    assert story.hub.files("me/secret") == {} and (story.scratch / "cache" / "models--me--secret").is_dir()
    assert story.pushed["pull request"] and len(story.hub.files("me/segformer-bank", "refs/pr/1")) == 4


def test_the_card_keeps_its_own_text_and_its_snippet_works(story):
    card = ModelCard.load(story.scratch / "card.md")
    assert card.text.count("Written by us.") == card.text.count("# SwiTTA expert bank") == 1 and "33.5" in card.text
    assert (card.data.license, card.data.base_model, card.data.base_model_relation) == ("mit", "org/vit", "adapter")
    assert card.data.pipeline_tag == "image-classification" and card.data.tags[0] == "docks"
    assert story.pulled["snippet"] >= 2


def test_failures_are_explained_and_lose_nothing(story):
    pushed, pulled = story.pushed, story.pulled
    assert all(
        "401" in message and "token" in message for message in (pushed["401"], pushed["bad token"], pulled["401"])
    )
    assert "404" in pulled["404"] and "me/nothing" in pulled["404"] and "404" in pulled["no revision"]
    for message in (pulled["500"], *(pushed[f"500 on {route}"] for route in ("resolve", "preupload", "commit"))):
        assert "500" in message and "try again" in message
    assert "another base model" in pulled["wrong base"]
    assert pushed["unchanged"] and pushed["good token"] is None


def test_a_private_push_never_lands_in_a_public_repository(story):
    assert "Nothing was uploaded" in story.pushed["public"]


def test_a_push_leaves_the_base_models_own_card(story):
    files = story.pushed["beside its base"]
    assert files["README.md"] == OWN_CARD and {"swiftta_config.json", "model.safetensors"} < files.keys()


def test_a_model_loaded_by_hand_at_a_revision_gives_a_bank_that_loads_elsewhere(story):
    assert story.pulled["by hand"]


def test_offline_mode(story):
    assert story.offline["vit"] == story.pushed["vit"] and story.offline["base"] == "image-classification"
    assert "offline mode" in story.offline["pull"] and "offline mode" in story.offline["push"]
