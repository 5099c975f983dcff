import os

import standin

os.environ["USE_HUB_KERNELS"] = "0"  # transformers would refuse a device that the hub has none for
standin.install()
