package allfold

import (
	"cmp"
	"context"
	"log/slog"
	"maps"
	"slices"
	"strconv"
	"time"

	"allfold/internal/capi"
)

// Config holds the settings of a new communicator. A nil or zero one sets nothing. What is not set
// comes from the variable ALLFOLD_<NAME> or else its default; in a group or a communicator of
// survivors, it comes from the parent.
type Config struct {
	// Device is where the communicator's buffers live. A group has its parent's.
	Device Device
	// Timeout is how long each step waits for a silent rank.
	Timeout time.Duration
	// Deterministic keeps NCCL from reducing, so that every route gives the same bits.
	Deterministic bool
	// Options sets any option by name, such as "token", and overrides Timeout and Deterministic.
	// docs/configuration.md lists them.
	Options map[string]string
	// Logger receives the library's log, up to the level of the option "log", by default "info".
	// Its handler may run on any thread, and must not call this package.
	Logger *slog.Logger
}

// apply copies the settings, and the callbacks of hooks, to a C configuration.
func (c *Config) apply(config uintptr, hooks capi.Hooks) error {
	err := take(capi.Allfold_config_set_interrupt_callback(
		config, capi.InterruptCallback, hooks.Context()))
	if err == nil && c.Logger != nil {
		err = take(capi.Allfold_config_set_log_callback(config, capi.LogCallback, hooks.Context()))
	}
	if err == nil && c.Device != Auto {
		var ordinal int32
		if ordinal, err = c.Device.ordinal(); err == nil {
			err = take(capi.Allfold_config_set_device(config, ordinal))
		}
	}
	set := func(name, value string) {
		if err = cmp.Or(err, checkText("an option", name+value)); err == nil {
			err = take(capi.Allfold_config_set_option(config, name, value))
		}
	}
	if c.Timeout != 0 {
		set("timeout", strconv.FormatFloat(c.Timeout.Seconds(), 'f', -1, 64))
	}
	if c.Deterministic {
		set("deterministic", "true")
	}
	for _, name := range slices.Sorted(maps.Keys(c.Options)) {
		set(name, c.Options[name])
	}
	return err
}

var logLevels = map[capi.Allfold_log_level]slog.Level{
	capi.ALLFOLD_LOG_LEVEL_ERROR: slog.LevelError,
	capi.ALLFOLD_LOG_LEVEL_WARN:  slog.LevelWarn,
	capi.ALLFOLD_LOG_LEVEL_INFO:  slog.LevelInfo,
	capi.ALLFOLD_LOG_LEVEL_DEBUG: slog.LevelDebug,
}

func logTo(logger *slog.Logger) capi.LogFunc {
	if logger == nil {
		return nil
	}
	return func(level capi.Allfold_log_level, message string) {
		logger.Log(context.Background(), logLevels[level], message)
	}
}
