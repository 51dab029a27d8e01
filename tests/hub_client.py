"""What `test_hub.py` runs in fresh processes. Each step prints its findings as JSON."""

import json
import os
import re
import sys
import time
import urllib.request
from pathlib import Path

import transformers
from tiny import ROOT, clean, mixed, pictures, snapshot

from hf_swiftta import SwiTTAWrapper
from hf_swiftta.cli.main import main
from hf_swiftta.hub import remote
from hf_swiftta.media.processors import resized

STORED = {f"me/{path.parts[-3]}-{path.parts[-2]}": path for path in sorted(ROOT.glob("tests/stored/*/*/bank"))}


def answers(model):
    with model.frozen():
        results = model.predict(pictures(mixed(9, 50)), stream="check")
    return [[r.expert_id, r.mask.tolist() if hasattr(r, "mask") else list(map(vars, r.top_k))] for r in results]


def failure(call):
    try:
        call()
    except (OSError, ValueError) as error:
        return str(error)


def fail_on(pattern):
    urllib.request.urlopen(f"{os.environ['HF_ENDPOINT']}/fail", pattern.encode())


def push(scratch):
    found = {}
    for kind in ("vit", "resnet", "segformer"):
        model = SwiTTAWrapper.from_pretrained(f"org/{kind}")
        model.image_processor = resized(model.image_processor, 48, 64)
        model.calibrate(pictures(clean(100)))
        model.predict(pictures(mixed(48)))
        model.push_to_hub(f"me/{kind}-bank", resume_state=True)
        model.predict(pictures(mixed(18, 1)))
        model.push_to_hub(f"me/{kind}-bank", commit_message=f"second {kind}", results={"mIoU": 33.5})
        found[kind] = answers(model)

    model.push_to_hub("secret", private=True, revision="site-a", subfolder="dock/2")
    found["pull request"] = model.push_to_hub("me/segformer-bank", create_pr=True, resume_state=True).pr_url
    model.save_pretrained(scratch / "bank")
    (scratch / "bank" / "private.png").touch()
    found["command"] = main(["push", str(scratch / "bank"), "me/from-shell"])
    for repo, bank in STORED.items():
        main(["push", str(bank), repo, "--base-model", "org/stored", "--resume-state"])
    local = SwiTTAWrapper.from_pretrained(scratch / "bank", base_model=scratch / "segformer")
    local.push_to_hub("me/mirrored")

    by_hand = SwiTTAWrapper(transformers.ViTForImageClassification.from_pretrained("org/vit", revision="old"))
    by_hand.calibrate(clean(16))
    by_hand.save_pretrained(scratch / "by-hand")
    model.push_to_hub("org/segformer")
    found["public"] = failure(lambda: model.push_to_hub("me/segformer-bank", private=True))

    before = snapshot(model)
    found["401"] = failure(lambda: model.push_to_hub("me/segformer-bank", token="wrong"))
    found["bad token"] = failure(lambda: remote.check_token("me/x", "wrong"))
    found["good token"] = failure(lambda: remote.check_token("me/x"))
    for route in ("resolve", "preupload", "commit"):
        fail_on(f"/{route}/")
        found[f"500 on {route}"] = failure(lambda: model.push_to_hub("me/segformer-bank", resume_state=True))
    fail_on("")
    return found | {"unchanged": snapshot(model) == before}


def pull(scratch):
    load = SwiTTAWrapper.from_pretrained
    fail_on("safetensors")
    found = {"500": failure(lambda: load("me/vit-bank"))}
    fail_on("")
    found |= {kind: answers(load(f"me/{kind}-bank")) for kind in ("vit", "resnet", "segformer")}
    load("org/vit")
    found["by hand"] = load(scratch / "by-hand").is_calibrated
    where = {"revision": "site-a", "subfolder": "dock/2", "cache_dir": scratch / "cache"}
    found["401"] = failure(lambda: load("me/secret", token=False, **where))
    found["private"] = answers(load("me/secret", **where))
    found["local files"] = answers(load("me/secret", local_files_only=True, **where))
    found["404"] = failure(lambda: load("me/nothing"))
    found["no revision"] = failure(lambda: load("me/vit-bank", revision="v9"))
    found["wrong base"] = failure(lambda: load("me/vit-bank", base_model="org/other-vit"))

    os.chdir(scratch)
    pictures(clean(1))[0].save("frame.jpg")
    names = {}
    exec(re.search(r"```python\n(.*?)```", Path("card.md").read_text(), re.DOTALL)[1], names)
    return found | {"snippet": len(names["model"].experts)}


def offline(scratch):
    model = SwiTTAWrapper.from_pretrained("me/vit-bank")
    return {
        "vit": answers(model),
        "base": SwiTTAWrapper.from_pretrained("org/vit").task,
        "pull": failure(lambda: SwiTTAWrapper.from_pretrained("me/from-shell")),
        "push": failure(lambda: model.push_to_hub("me/vit-bank")),
    }


if __name__ == "__main__":
    time.sleep = lambda _: None  # the client waits between retries
    print(json.dumps(globals()[sys.argv[1]](Path(sys.argv[2]))))
