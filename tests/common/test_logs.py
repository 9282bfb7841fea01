import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fedgant.common import logs
from support.logs import collecting

LOGGER = logs.get_logger("fedgant.anything")


def test_each_thread_has_its_own_log_even_on_a_thread_that_they_share():
    together = threading.Barrier(2)

    def client(name):
        with collecting([]) as lines:
            LOGGER.info(f"{name} is 100% here")
            logs.current().round, logs.current().client = 3, name
            together.wait()
            shared.submit(logs.in_this_context(lambda: LOGGER.info("trained"))).result()
        return lines

    with ThreadPoolExecutor(1) as shared, ThreadPoolExecutor(2) as clients:
        for name, (plain, stamped) in zip("ab", clients.map(client, "ab"), strict=True):
            assert plain == f"{name} is 100% here"
            assert re.fullmatch(rf"\S+Z round=3 client={name} trained", stamped)


def test_a_context_with_no_handler_is_silent_and_the_outer_one_returns(logged):
    with logs.sent_to():
        LOGGER.warning("unheard")
    LOGGER.warning("heard")
    assert logged == ["heard"]


@pytest.mark.parametrize(
    "setup",
    [
        "logging.basicConfig(level='DEBUG')",
        "logging.disable()",
        "logging.config.dictConfig({'version': 1})",
        "logging.config.dictConfig({'version': 1, 'loggers': {'fedgant': {'level': 'ERROR'}}})",
    ],
)
def test_a_users_own_logging_neither_drops_nor_doubles_a_line(setup):
    program = f"""
import logging.config, pathlib
from fedgant.cli.output.terminal import TERMINAL
from fedgant.common import logs
logger = logs.get_logger("fedgant.anything")
{setup}
with logs.sent_to(TERMINAL, logs.LogFile(pathlib.Path("log"))):
    logger.debug("detail")
    logger.info("news")
    logger.warning("caution")
    logger.error("failure")
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (ended.stdout, ended.stderr) == ("news\ncaution\n", "failure\n")
    assert Path("log").read_text() == "news\ncaution\nfailure\n"
