import logging
import re
import threading
from concurrent.futures import ThreadPoolExecutor

from fedgant.common import logs
from support.logs import collecting

LOGGER = logging.getLogger("fedgant.anything")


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
