"""Reward functions, against a judge's server on loopback."""

import asyncio
import json
import threading
import time
from collections import Counter
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from agentrl_jax.episodes import read_episodes
from agentrl_jax.errors import RunError
from agentrl_jax.sampler import rewards


class Judge(BaseHTTPRequestHandler):
    """Scores a transcript by its length. `server.fails` has, by task, how many calls fail, and how."""

    def do_POST(self):
        server, asked = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.calls[asked["task"]] += 1
            server.active += 1
            server.most = max(server.most, server.active)
        times, how = server.fails.get(asked["task"], (0, None))
        fails = server.calls[asked["task"]] <= times
        time.sleep(3 if fails and how == "hang" else 0.1)
        with server.lock:
            server.active -= 1
        self.send_response(503 if fails else 200)
        self.end_headers()
        self.wfile.write(b"busy" if fails else json.dumps([len(text) for text in asked["texts"]]).encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(rewards, "_FIRST_PAUSE", 0.01)
    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        server.lock, server.calls, server.active, server.most, server.fails = threading.Lock(), Counter(), 0, 0, {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def judged(episodes, *, port: int):
    connection = HTTPConnection("127.0.0.1", port)
    texts = ["".join(turn.text for turn in episode.turns) for episode in episodes]
    connection.request("POST", "/", json.dumps({"task": episodes[0].job.task, "texts": texts}))
    return json.loads(connection.getresponse().read())


async def group_size(episodes):
    await asyncio.sleep(0)
    return [len(episodes)] * len(episodes)


def undecided(episodes):
    return [None] + [1] * (len(episodes) - 1)


def too_few(episodes):
    return [1.0]


def run_with(train, functions, overrides="", method="grpo"):
    listed = json.dumps(functions).replace("HERE", __name__)
    return train(
        method, f"iterations=1 rollout.tasks=5 rollout.group_size=3 {overrides}", f"rewards.functions={listed}"
    )


def asking(server, **more):
    return {"name": "HERE:judged", "args": {"port": server.server_port}} | more


def test_weighted_functions_see_whole_groups_truncated_or_not_within_the_limit(train, server):
    limits = "rewards.concurrency=2 rollout.max_turns=1 eval.every=1 eval.episodes=2"
    run = run_with(train, [asking(server, weight=0.5), "HERE:group_size"], limits)
    episodes = read_episodes(run.folder.episodes_file(1))
    assert {episode.end for episode in episodes} == {"max_turns"}
    assert [episode.reward for episode in episodes] == [0.5 * len(episode.turns[0].text) + 3 for episode in episodes]
    line = run.metrics[0]
    assert (line["train/reward/group_size"], line["eval/reward/group_size"]) == (3, 1)
    assert line["train/reward"] == pytest.approx(0.5 * line["train/reward/judged"] + 3)
    assert run.terms[0].coefficient.any() and server.most == 2


def test_retries_are_bounded_and_a_group_without_a_score_is_lost(train, server):
    server.fails = {0: (2, "refuse"), 1: (1, "hang"), 2: (9, "refuse"), 3: (9, "hang")}
    run = run_with(train, [asking(server)], "rewards.timeout=1")
    assert server.calls == {0: 3, 1: 2, 2: 3, 3: 3, 4: 1}
    assert {episode.job.task for episode in read_episodes(run.folder.episodes_file(1))} == {0, 1, 4}
    assert run.metrics[0]["train/lost"] == 6


def test_a_judge_that_is_down_stops_the_run(train, server):
    server.fails = dict.fromkeys(range(5), (9, "refuse"))
    with pytest.raises(RunError, match="reward function judged failed with JSONDecodeError"):
        run_with(train, [asking(server)])


def test_none_loses_one_episode_and_a_wrong_result_is_named(train):
    assert run_with(train, ["HERE:undecided"]).metrics[0]["train/lost"] == 5
    with pytest.raises(RunError, match=r"too_few returned \[1.0\].*each of the 3 episodes"):
        run_with(train, ["HERE:too_few"])


def test_continuations_are_scored_too_and_still_replay(train):
    run = run_with(train, ["HERE:group_size"], "env.reward_scale=0", method="factor")
    assert (run.metrics[0]["train/reward"], run.metrics[0]["branch/diverged"]) == (3, 0)
    assert run.metrics[0]["method/value_loss"] == pytest.approx(4**2 / 2, rel=0.1)
