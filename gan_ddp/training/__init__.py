"""From a configuration to objects, and the loop that drives them."""

from gan_ddp.errors import refuse_windows

refuse_windows()  # Before an import of what Windows lacks.
