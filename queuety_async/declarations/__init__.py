"""What an app declares (limits, allowances, schedules, handlers' options), while its versions differ."""
