"""The asynchronous strategy, against a real Redis."""

import contextlib
import re
import shutil
import signal
import socket
import subprocess

import pytest
import redis
from launching import free_port, latest, metrics, narrowed, saved_steps, start, wait_until
from toys import sabotage

from gan_ddp.strategies.servers.redis import link

pytestmark = pytest.mark.slow

PASSWORD = "s3cret-word"
ENDLESS = "train.steps=1000000"
SLOWLY = sabotage("dawdle", 1, 10**6)


class Redis:
    def __init__(self):
        assert shutil.which("redis-server"), "these tests need redis-server: apt install redis-server"
        self.port = free_port()
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url)
        self.start()

    def start(self):
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--requirepass", PASSWORD, "--save", ""]
        self.process = subprocess.Popen(["redis-server", *options], stdout=subprocess.DEVNULL)
        wait_until(self._listens)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def server(self, run_dir, *overrides, **options):
        return start(run_dir, "strategy.name=redis", f"strategy.url={self.url}", *overrides, **options)

    def worker(self, run_dir, *overrides, **options):
        return self.server(run_dir, "strategy.role=worker", *overrides, **options)


@pytest.fixture
def store():
    started = Redis()
    yield started
    started.stop()


def workers_heard(lines):
    return {key.split("/")[1] for line in lines for key in line if key.startswith("worker/")}


def test_workers_die_and_join_while_keys_stay_few_and_the_password_stays_secret(tmp_path, store):
    store.client.set("someone-elses", "key")
    server, first = store.server(tmp_path, ENDLESS, SLOWLY), store.worker(tmp_path, ENDLESS, SLOWLY)
    wait_until(lambda: metrics(tmp_path))
    first.signal(signal.SIGKILL)
    second = store.worker(tmp_path, ENDLESS, SLOWLY)
    wait_until(lambda: len(workers_heard(metrics(tmp_path))) == 2)

    ours = store.client.keys("gan_ddp:*")
    assert 4 <= len(ours) <= 5
    assert all(store.client.pttl(key) != -1 for key in ours)
    assert "another model" in store.worker(tmp_path, ENDLESS, SLOWLY, "model.args.norm=true").expect(2)

    server.signal(signal.SIGTERM)
    assert "Stopped and saved" in server.expect(0)
    second.expect(0)
    assert store.client.keys() == [b"someone-elses"]
    assert latest(tmp_path)["config"]["strategy"]["url"] == f"redis://127.0.0.1:{store.port}/0"
    assert PASSWORD not in server.output + first.output + second.output
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and PASSWORD.encode() in path.read_bytes()]


def test_two_runs_share_a_redis(tmp_path, store):
    jobs = [store.server(tmp_path / name, f"run.seed={seed}", ranks=2) for seed, name in enumerate("ab")]
    for job, name in zip(jobs, "ab", strict=True):
        job.expect(0)
        assert len(workers_heard(metrics(tmp_path / name))) == 1
    assert "already finished" in store.server(tmp_path / "a", ranks=2).expect(0)


def test_stale_gradients_are_dropped_and_counted(tmp_path):
    options = ["strategy={name: redis, max_staleness: 0}", "train.steps=20", sabotage("dawdle", 1, 10**6, ranks=[1, 2])]
    start(tmp_path, *options, ranks=3).expect(0)
    assert metrics(tmp_path)[-1]["dropped_gradients"] > 0
    assert {line["staleness"] for line in metrics(tmp_path)} == {0}
    assert max(value for line in metrics(tmp_path) for key, value in line.items() if key.endswith("/staleness")) > 0


def test_a_non_finite_gradient_is_rejected_and_its_worker_named(tmp_path):
    job = start(tmp_path, "strategy.name=redis", "model.args.norm=true", sabotage("infinity", 3, ranks=[1]), ranks=2)
    output = job.expect(0)
    assert f"non-finite discriminator gradient from worker {socket.gethostname()}-{job.processes[1].pid}" in output
    assert metrics(tmp_path)[-1]["rejected_gradients"] == 1
    assert all(tensor.isfinite().all() for tensor in latest(tmp_path)["discriminator"].values())


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_redis_gives_a_clear_error_and_the_run_resumes(tmp_path, store, fault):
    job = store.server(tmp_path, ENDLESS, "train.timeout_seconds=8", sabotage("dawdle", 1, 10**6, ranks=[1]), ranks=2)
    wait_until(lambda: metrics(tmp_path))
    store.process.send_signal(fault)
    assert job.expect(1).count(f"Lost Redis at redis://127.0.0.1:{store.port}") == 2
    assert PASSWORD not in job.output
    (step,) = saved_steps(tmp_path)
    store.stop()
    store.start()
    assert f"from step {step}" in store.server(
        tmp_path, f"train.steps={step + 2}", "loss.regularizers=null", ranks=2
    ).expect(0)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_worker_notices_a_lost_server_whose_keys_then_expire(tmp_path, store, fault):
    job = store.server(tmp_path, ENDLESS, "train.timeout_seconds=8", ranks=2)
    wait_until(lambda: metrics(tmp_path))
    job.signal(fault, [0])
    assert job.wait([1]) == [1]
    assert "is gone" in job.output
    wait_until(lambda: not store.client.keys())


def test_mistakes_in_reaching_redis_are_explained(tmp_path, store):
    def refusal(*overrides, **options):
        output = start(tmp_path, "strategy.name=redis", *overrides, **options).expect(2)
        assert "wrong-word" not in output
        return output

    assert "wants another password" in refusal(f"strategy.url=redis://:wrong-word@127.0.0.1:{store.port}")
    assert "Cannot reach Redis" in refusal(f"strategy.url=redis://127.0.0.1:{free_port()}?password=wrong-word")
    assert "must look like" in refusal("strategy.url=:wrong-word@127.0.0.1")
    assert "apt install redis-server" in refusal(ranks=2, environment={"PATH": tmp_path})
    bare = ["strategy.name=redis", f"strategy.url=redis://127.0.0.1:{store.port}"]
    start(tmp_path, *bare, ranks=2, environment={"GAN_DDP_REDIS_PASSWORD": PASSWORD}).expect(0)


def test_runs_that_differ_only_in_the_database_do_not_hear_each_other(tmp_path, store):
    with contextlib.chdir(tmp_path):
        (tmp_path / "other").mkdir()
        server, worker = store.server("run", ENDLESS, SLOWLY), store.worker("run", ENDLESS, SLOWLY)
        wait_until(lambda: metrics(tmp_path / "run"))
    with contextlib.chdir(tmp_path / "other"):
        store.server("run", f"strategy.url={store.url.removesuffix('0')}1", ranks=2).expect(0)
    step = metrics(tmp_path / "run")[-1]["step"]
    wait_until(lambda: metrics(tmp_path / "run")[-1]["step"] > step + 4 or not worker.processes[0].is_alive())
    assert worker.processes[0].is_alive() and server.processes[0].is_alive()


@pytest.mark.parametrize("limit", ["proto-max-bulk-len", "client-query-buffer-limit"])
def test_a_net_that_is_too_large_for_redis_is_named(tmp_path, store, limit):
    store.client.config_set(limit, "1mb")
    options = ["--config=dcgan", *narrowed("dcgan"), "model.args.width=128", "eval.every=0"]
    output = store.server(tmp_path, base=options, ranks=2).expect(2)
    assert output.count("does not take a value as large as the generator") == 1 and limit in output
    assert not saved_steps(tmp_path)


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("ACL SETUSER default -eval", "'eval' command"),
        ("ACL SETUSER default -hset", "'hset' command"),
        ("ACL SETUSER default resetchannels", "channels"),
        ("CONFIG SET maxmemory 1", "Raise its maxmemory"),
    ],
)
def test_what_redis_refuses_is_named_before_training(tmp_path, store, command, named):
    store.client.execute_command(*command.split())
    (error,) = [line for line in store.server(tmp_path, ranks=2).expect(2).splitlines() if "error" in line]
    assert "refused a command" in error and named in error and error.isprintable()
    assert not saved_steps(tmp_path)


def test_a_server_that_is_refused_in_mid_run_saves(tmp_path, store):
    job = store.server(tmp_path, ENDLESS, sabotage("dawdle", 1, 10**6, ranks=[1]), ranks=2)
    wait_until(lambda: metrics(tmp_path))
    store.client.execute_command("ACL", "SETUSER", "default", "-hset")
    assert "'hset' command" in job.expect(2)
    assert saved_steps(tmp_path)


def test_the_listed_commands_are_all_that_a_run_needs(tmp_path, store):
    rules = [f"+{command}" for command in re.findall("[A-Z]+", link._COMMANDS)]
    store.client.execute_command("ACL", "SETUSER", "gan", "on", ">word", "~gan_ddp:*", "&gan_ddp:*", *rules)
    store.server(tmp_path, f"strategy.url=redis://gan:word@127.0.0.1:{store.port}/3", ranks=2).expect(0)
    assert "DB index is out of range" in store.server(tmp_path, f"strategy.url={store.url}99").expect(2)
