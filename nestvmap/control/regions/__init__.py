"""Regions: functions that run example by example within a pass, which goes on with the results."""
