#!/usr/bin/env bash
# Wait for the end of the boot, and fail if a unit has failed.
systemctl is-system-running --wait && exit
systemctl --failed --no-pager
journalctl --boot --priority=warning --no-pager
exit 1
