"""Rules for command-line flags, which spare dependents a dependency on Skylib."""

SettingInfo = provider(doc = "The value of a flag.", fields = ["value"])

def _setting_impl(ctx):
    return SettingInfo(value = ctx.build_setting_value)

string_flag = rule(implementation = _setting_impl, build_setting = config.string(flag = True))

string_list_flag = rule(
    implementation = _setting_impl,
    build_setting = config.string_list(flag = True),
)
