"""Files between the driver and workers that do not share its disk. Those that do share it move nothing."""
