"""The names and column order of the network's inputs. `profiles.build_features` fills them.

After any change to `FEATURE_WIDTHS`, retrain the first model.
"""

from itertools import accumulate

FEATURE_WIDTHS = {
    "main_profile": 7,  # six deciles and the mean
    "profile_differences": 26,  # other profiles, relative to the main one
    "demand_magnitudes": 3,  # typical demand, root mean square and 28-day maximum
    "last_hours": 3,
    "occupancy": 5,  # fractions of days with any demand and with high demand
    "level_ratios": 5,
    "sample_size": 1,
    "autocorrelation": 4,
    "trend": 11,
    "weekday": 4,
    "holiday": 4,
    "time_of_day": 6,  # sines, then cosines, of three harmonics
    "site_scale": 1,
    "resolution": 1,
}

# The weather neuron's inputs, which follow the perceptron's.
WEATHER_FEATURES = ("cold", "heat", "wind", "rain", "snow", "day_rain", "previous_day_rain")

FEATURE_COLUMNS = {
    name: range(end - width, end)
    for (name, width), end in zip(
        FEATURE_WIDTHS.items(), accumulate(FEATURE_WIDTHS.values()), strict=True
    )
}

TIME_OF_WEEK_COLUMNS = (*FEATURE_COLUMNS["weekday"], *FEATURE_COLUMNS["time_of_day"])
