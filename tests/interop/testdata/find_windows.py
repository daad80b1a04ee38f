"""Prints FROM and UNTIL for each calendar vector on standard input."""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "../../../examples/python"))
from calendar_quota import CalendarQuota

for vector in json.load(sys.stdin):
    print(*CalendarQuota(1, vector["unit"], vector["zone"], vector["start_day"]).find_window(vector["now_ms"]))
