"""`hf://OWNER/NAME`, through the real huggingface_hub against a server on loopback that answers as the hub does."""

import hashlib
import http.server
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from sslrun.errors import UserError
from sslrun.weights.hub import parse_address
from tests.support.commands import SMALL, difference, with_sslrun
from tests.support.published import assert_same, timm_folder

FIRST = "1" * 40
SECOND = "2" * 40


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        _, _, name, _, revision, file = self.path.split("/")
        commit = self.server.branches.get(revision, revision)
        self.server.requests.append(file)
        path = Path(self.server.root, commit, file)
        refusals = {"gated": (401, "GatedRepo"), "missing": (401, "RepoNotFound"), "denied": (403, None)}
        if self.server.down:
            return  # The connection closes without an answer.
        if name in refusals:
            self.answer(*refusals[name])
        elif not path.parent.exists():
            self.answer(404, "RevisionNotFound")
        elif not path.exists() or name == "empty":
            self.answer(404, "EntryNotFound", commit)
        else:
            self.answer(200, None, commit, path.read_bytes())

    do_HEAD = do_GET

    def answer(self, status, error, commit=None, content=b""):
        self.send_response(status)
        headers = {"X-Error-Code": error, "X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}
        for name, value in (headers | {"Content-Length": str(len(content))}).items():
            if value:
                self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path):
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root = tmp_path / "served"
        server.branches = {"main": FIRST, "v1": FIRST}
        server.requests = []
        server.down = False
        server.network = timm_folder(server.root / FIRST, "test_resnet", mean=(0.1, 0.2, 0.3))
        thread = threading.Thread(target=server.serve_forever, args=(0.05,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def python(hub, *arguments, **variables):
    """huggingface_hub reads its variables on import, so it needs a new interpreter."""
    env = {name: value for name, value in with_sslrun().items() if not name.startswith("HF_")}
    env |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": os.path.abspath("home")}
    env |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    result = subprocess.run([sys.executable, *arguments], env=env | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


OPEN_EACH = """
import json, sys
from sslrun.errors import UserError
from sslrun.weights.hub import open_repository

def outcome(address):
    try:
        return str(open_repository(address))
    except UserError as error:
        return str(error)

print(json.dumps([outcome(address) for address in sys.argv[1:]]))
"""


def outcomes(hub, *addresses, **variables):
    return json.loads(python(hub, "-c", OPEN_EACH, *addresses, **variables))


def test_each_refusal_says_which_it_is(hub):
    expected = {
        "hf://lab/model": f"hf://lab/model@{FIRST}",
        "hf://lab/model@v1": f"hf://lab/model@{FIRST}",
        "hf://lab/model@v2": "has no revision 'v2'",
        "hf://lab/gated": "is gated",
        "hf://lab/missing": "does not exist, or is private",
        "hf://lab/denied": "denies access",
        "hf://lab/empty": "has no config.json",
    }
    for outcome, wanted in zip(outcomes(hub, *expected), expected.values(), strict=True):
        assert wanted in outcome


@pytest.mark.slow
def test_the_cache_serves_without_a_network(hub):
    Path("file").touch()
    assert "Cannot store" in outcomes(hub, "hf://lab/model", HF_HOME=os.path.abspath("file"))[0]
    (pinned,) = outcomes(hub, "hf://lab/model")
    hub.down = True
    assert outcomes(hub, "hf://lab/model") == [pinned]
    hub.requests.clear()
    cached, other = outcomes(hub, "hf://lab/model", "hf://lab/other", HF_HUB_OFFLINE="1")
    assert cached == pinned and "HF_HUB_OFFLINE forbids a download" in other and not hub.requests


@pytest.mark.full  # huggingface_hub tries again for a while.
def test_an_unreachable_hub_is_named(hub):
    hub.down = True
    assert f"http://127.0.0.1:{hub.server_port} is unreachable" in outcomes(hub, "hf://lab/model")[0]


@pytest.mark.parametrize(
    "address", ["hf://", "hf://name", "hf://a/b/c.pth", "hf://a/b@", "hf://a/b@x/../y", "hf://a b/c"]
)
def test_a_malformed_address(address):
    with pytest.raises(UserError, match="Write hf://OWNER/NAME"):
        parse_address(address)


LOAD = """
import torch, sslrun
backbone, _ = sslrun.load("hf://lab/model")
torch.save(backbone(torch.linspace(0, 1, 3072).view(1, 3, 32, 32)), "features.pt")
"""


@pytest.mark.full
def test_shards_download_and_then_load_offline(hub):
    folder = hub.root / FIRST
    tensors = load_file(folder / "model.safetensors")
    os.remove(folder / "model.safetensors")
    places = {name: f"part-{number % 2}.safetensors" for number, name in enumerate(tensors)}
    for part in set(places.values()):
        save_file({name: tensor for name, tensor in tensors.items() if places[name] == part}, folder / part)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    for offline in ("0", "1"):
        hub.requests.clear()
        python(hub, "-c", LOAD, HF_HUB_OFFLINE=offline)
        assert_same(torch.load("features.pt"), hub.network(torch.linspace(0, 1, 3072).view(1, 3, 32, 32)))
        assert bool(hub.requests) == (offline == "0")
        os.remove("features.pt")


@pytest.mark.full
def test_a_run_records_its_commit_and_continues_without_the_hub(hub, images):
    command = ["-m", "sslrun", "train", *images, *SMALL, "model.weights=hf://lab/model", "train.steps=2"]
    command += ["eval.every_steps=0", "distributed.nproc=2"]
    python(hub, *command, "run.dir=whole")
    python(hub, *command, "run.dir=broken", "train.stop_at=1")
    assert f"weights: hf://lab/model@{FIRST}" in Path("broken/config.yaml").read_text()
    hub.branches["main"] = SECOND
    shutil.rmtree("home")
    hub.requests.clear()
    python(hub, *command, "run.dir=broken")
    assert difference("whole", "broken") == 0 and not hub.requests
