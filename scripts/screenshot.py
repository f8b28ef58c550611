"""Make the pictures of the dashboard: python scripts/screenshot.py [--seconds 75].

Actors play Ms. Pac-Man at random, and a learner fits a linear value function to their frames.
It needs the dev extra, and Chromium on PATH.
"""

import argparse
import io
import multiprocessing
import shutil
import socket
import sys
import time
from pathlib import Path
from unittest import mock

import ale_py
import gymnasium as gym
import numpy as np
from PIL import Image
from playwright.sync_api import Page, sync_playwright

import replayhub
from replayhub.integrations.gymnasium import Record

DOCS = Path(__file__).parents[1] / "docs"
WIDTH = 1320
NAME, ACTORS = "ms-pacman", 4
FLAGS = (
    (Path(__file__).parents[1] / "tests/server/api/dashboard/chromium-flags.txt")
    .read_text()
    .split()
)


def act(url: str, number: int) -> None:
    gym.register_envs(ale_py)
    game = gym.wrappers.AtariPreprocessing(gym.make("ALE/MsPacman-v5", frameskip=1))
    stacked = gym.wrappers.FrameStackObservation(game, 4)
    # The dashboard names a writer after its machine, which a published picture should not.
    with (
        mock.patch.object(socket, "gethostname", return_value=f"actor-{number}"),
        Record(stacked, replayhub.Client(url).buffer(NAME)) as env,
    ):
        env.action_space.seed(number)
        env.reset(seed=number)
        while True:
            _, _, terminated, truncated, _ = env.step(env.action_space.sample())
            if terminated or truncated:
                env.reset()


def learn(url: str) -> None:
    weights = np.zeros(21 * 21)
    with (
        mock.patch.object(socket, "gethostname", return_value="learner"),
        replayhub.Client(url).buffer(NAME).batches(64, n_step=3, gamma=0.99) as batches,
    ):
        for batch in batches:
            now, later = (
                batch[field][:, -1, ::4, ::4].reshape(len(batch), -1) / 255
                for field in ("obs", "next_obs")
            )
            error = np.sign(batch["reward"]) + batch.discounts * (later @ weights) - now @ weights
            weights += 0.002 * (batch.weights * error) @ now / len(batch)
            batches.update_priorities(batch.ids, np.abs(error))
            # As long as a network's step might take.
            time.sleep(0.02)


def above(page: Page, selector: str) -> bytes:
    page.locator(".filmstrip").first.wait_for()
    rest = page.locator(selector).bounding_box()
    if rest is None:
        sys.exit("the page does not show the buffer")
    return page.screenshot(clip={"x": 0, "y": 0, "width": WIDTH, "height": rest["y"]})


def photograph(chromium: str, url: str, seconds: float) -> dict[str, bytes]:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        page = browser.new_page(viewport={"width": WIDTH, "height": 1200}, color_scheme="light")
        # Only now, since starting a browser would show as a dip in the rates.
        time.sleep(seconds)
        page.goto(f"{url}/#/buffers/{NAME}")
        page.locator(".chart canvas").nth(7).wait_for()
        activity = above(page, ".records")
        page.goto(f"{url}/#/buffers/{NAME}/inside?order=priority")
        page.locator(".ranges tbody tr").first.wait_for()
        return {"dashboard.png": activity, "items.png": above(page, ".ranges")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=75, help="how long to run first")
    seconds = parser.parse_args().seconds
    chromium = shutil.which("chromium") or sys.exit("chromium is not on PATH")
    with replayhub.local() as client:
        frames = {"obs": 0, "next_obs": 0}
        client.create_buffer(
            NAME, kind="prioritized", capacity=100_000, frames=frames, min_size=1000, seed=0
        )
        spawn = multiprocessing.get_context("spawn")
        roles = [spawn.Process(target=act, args=(client.url, n + 1)) for n in range(ACTORS)]
        roles.append(spawn.Process(target=learn, args=(client.url,)))
        for role in roles:
            role.start()
        try:
            pictures = photograph(chromium, client.url, seconds)
            if not all(role.is_alive() for role in roles):
                sys.exit("an actor or the learner failed")
        finally:
            for role in roles:
                role.terminate()
                role.join()
    for name, png in pictures.items():
        Image.open(io.BytesIO(png)).convert("RGB").save(DOCS / name, optimize=True)
        print(f"wrote {DOCS / name} ({(DOCS / name).stat().st_size // 1000} kB)")


if __name__ == "__main__":
    main()
