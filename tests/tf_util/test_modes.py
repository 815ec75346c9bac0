from concurrent.futures import ThreadPoolExecutor

import tf_util
from tf_util import modes


def call_on_new_thread(function):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function).result()


def test_modes_nest_and_are_restored():
    with tf_util.mode(frozen=True), tf_util.mode(tiled=False):
        assert modes.get_current_mode() == modes.Mode(frozen=True, tiled=False)
    assert modes.get_current_mode() == modes.Mode()


def test_mode_reaches_another_thread_only_when_bound():
    with tf_util.mode(frozen=True):
        assert not call_on_new_thread(modes.get_current_mode).frozen
        assert call_on_new_thread(modes.bind_current_mode(modes.get_current_mode)).frozen
