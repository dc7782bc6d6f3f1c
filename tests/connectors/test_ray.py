"""The tensor transport under a real Ray, with a key. One driver serves the tests, in order."""

import os
import signal
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import pytest
from support import manual
from support.processes import Process
from support.ray_hosts import isolated, needs_ray

from softub._core._keygen import create_key

pytestmark = needs_ray
paths = pytest.mark.parametrize("path", ["direct", "wire"])


def start_driver(env):
    os.setpgrp()
    os.environ.update(env)
    return import_module("support.ray_driver").Driver()


@pytest.fixture(scope="module")
def driver():
    with isolated() as (host, env), Process() as process:
        create_key(key := f"{env['HOME']}/key", "aes-256-gcm", "4GiB")
        env |= {
            "SOFTUB_KEY": key,
            "PYTHONPATH": str(Path(__file__).parents[1]),
            "RAY_rdt_fetch_fail_timeout_milliseconds": "8000",
        }
        try:
            driver = host.adopt(process).make(start_driver, env)
            yield driver
            driver.close()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@paths
@pytest.mark.parametrize("name", ["dtypes", "layouts", "many", "all empty", "no tensor"])
def test_an_actor_gets_what_another_returned(driver, path, name):
    assert driver.to_actor(path, name) == driver.expected(name)


@paths
@pytest.mark.parametrize("way", ["to_driver", "put_by_actor", "put_by_driver", "into_a_buffer"])
def test_the_other_ways_to_pass_tensors(driver, path, way):
    before = driver.packets_sent(path)
    assert getattr(driver, way)(path, "plain") == driver.expected("plain")
    assert path == "direct" or driver.packets_sent(path) > before


def test_the_guide(driver):
    driver.run("\n".join(manual.examples(manual.ROOT / "docs/guides/ray.md")))


@paths
def test_a_dropped_object_is_revoked_and_freed(driver, path):
    assert driver.check_freeing(path).startswith("AccessDenied")


@pytest.mark.parametrize(
    ("name", "words"),
    [("sparse", "dense tensors only"), ("quantized", "dense tensors only"), ("meta", "on meta")],
)
def test_a_tensor_that_cannot_move_fails_its_task_alone(driver, name, words):
    assert words in driver.refusal(name)
    assert driver.to_actor("direct", "plain") == driver.expected("plain")


def test_a_paused_source_costs_a_timeout_and_no_actor(driver):
    in_driver, in_actor, *afterwards = driver.while_paused()
    assert in_driver.startswith("GetTimeoutError")
    assert "Timeout" in in_actor
    assert afterwards == [driver.expected("plain")] * 2


@paths
def test_a_dead_source_fails_its_receivers_which_go_on(driver, path):
    in_driver, in_actor, afterwards = driver.after_death(path)
    assert "PeerLost" in in_driver
    assert "PeerLost" in in_actor
    assert afterwards == driver.expected("plain")
