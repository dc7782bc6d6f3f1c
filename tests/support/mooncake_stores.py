"""Clients of `mooncake.store`, to put in other processes."""

import gc
import logging
import logging.handlers
import os

from softub.transfer import replace_mooncake

SETTINGS = {"local_hostname": "localhost", "metadata_server": "P2PHANDSHAKE"}


class Client:
    """Keywords in capitals are its variables, and the rest go to `setup`, whose result is `code`.

    Other methods are the store's.
    """

    def __init__(self, **settings):
        replace_mooncake()
        from mooncake.store import MooncakeDistributedStore

        self._log = logging.handlers.BufferingHandler(1000)
        logging.getLogger("softub.store").addHandler(self._log)
        os.environ.update(
            {name: str(settings.pop(name)) for name in list(settings) if name.isupper()}
        )
        self.store = MooncakeDistributedStore()
        self._code = self.store.setup(SETTINGS | settings)

    def __getattr__(self, name):
        return getattr(self.store, name)

    def code(self):
        return self._code

    def log(self):
        return "\n".join(record.getMessage() for record in self._log.buffer)

    def put_with(self, key, value, **fields):
        from mooncake.store import ReplicateConfig

        return self.store.put(key, value, ReplicateConfig(**fields))

    def pool(self):
        return self.store._member.store.pool.describe()

    def forget(self):
        self.store = None
        gc.collect()

    def close_in_a_child(self):
        if (child := os.fork()) == 0:
            os._exit(self.store.close())
        return os.waitpid(child, 0)[1]
