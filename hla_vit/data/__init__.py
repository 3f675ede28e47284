"""From a download to batches on the device."""
