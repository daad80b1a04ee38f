package service

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/sluice/sluice/internal/service/envoy"
)

// Environment is the configuration that envoyproxy/ratelimit's environment variables stand for.
type Environment struct {
	// Options has a default for every listener. Its Redis and Logger are not set.
	Options Options
	// DefaultAdminAddress is port 9090 on the host of the HTTP listener.
	DefaultAdminAddress string
	// RedisURL is in the form that scriptctl --url takes, or empty.
	RedisURL            string
	LogLevel, LogFormat string
	// Warnings name the variables that are ignored.
	Warnings []string
}

// refusedVariables would change decisions, responses or authentication if they were ignored. The values say what to do.
var refusedVariables = map[string]string{
	"RESPONSE_DYNAMIC_METADATA":            "responses have no dynamic metadata",
	"LIMIT_PER_UNIT_HEADERS_ENABLED":       "use LIMIT_RESPONSE_HEADERS_ENABLED, or Envoy's enable_x_ratelimit_headers",
	"REDIS_AWS_IAM_AUTH":                   "use REDIS_AUTH",
	"REDIS_TLS_SKIP_HOSTNAME_VERIFICATION": "use a host name in REDIS_URL that the certificate has",
}

// ignoredVariables maps the prefix of a name to the reason why it has no effect.
var ignoredVariables = [][2]string{
	{"USE_STATSD", "metrics are at /metrics"},
	{"USE_DOG_STATSD", "metrics are at /metrics"},
	{"STATSD_", "metrics are at /metrics"},
	{"STATS_FLUSH_INTERVAL", "metrics are at /metrics"},
	{"EXTRA_TAGS", "metrics are at /metrics"},
	{"DISABLE_STATS", "metrics are at /metrics"},
	{"PROMETHEUS_PATH", "metrics are at /metrics"},
	{"PROMETHEUS_MAPPER_YAML", "metrics have fixed names"},
	{"NEAR_LIMIT_RATIO", "there is no near_limit metric"},
	{"TRACING_ENABLED", "the service exports no traces"},
	{"DEBUG_PORT", "there is no debug listener"},
	{"REDIS_PERSECOND", "all limits use REDIS_URL"},
}

// environmentReader accumulates the errors of all variables.
type environmentReader struct {
	Environment
	values map[string]string
	errs   []error
}

// ReadEnvironment interprets variables, which has the form of os.Environ. An empty value is the same as none.
func ReadEnvironment(variables []string) (*Environment, error) {
	r := environmentReader{values: map[string]string{}}
	for _, variable := range variables {
		name, value, _ := strings.Cut(variable, "=")
		r.values[name] = value
		r.checkSupport(name, value)
	}
	if backend := r.values["BACKEND_TYPE"]; backend != "" && backend != "redis" {
		r.addError("BACKEND_TYPE=%q is not supported: the only backend is redis", backend)
	}
	r.LogLevel, r.LogFormat, r.Options.Prefix = r.values["LOG_LEVEL"], r.values["LOG_FORMAT"], r.values["CACHE_KEY_PREFIX"]
	r.readListeners()
	r.readConfigSource()
	r.readEnvoyOptions()
	r.readRedisURL()
	return &r.Environment, errors.Join(r.errs...)
}

func (r *environmentReader) addError(format string, args ...any) {
	r.errs = append(r.errs, fmt.Errorf(format, args...))
}

func (r *environmentReader) checkSupport(name, value string) {
	if advice, isRefused := refusedVariables[name]; isRefused && r.readBool(name) {
		r.addError("%s is not supported: %s", name, advice)
	}
	if isEnabled, err := strconv.ParseBool(value); value == "" || err == nil && !isEnabled {
		return
	}
	for _, ignored := range ignoredVariables {
		if strings.HasPrefix(name, ignored[0]) {
			r.Warnings = append(r.Warnings, name+" is ignored: "+ignored[1])
		}
	}
}

func (r *environmentReader) readBool(name string) bool {
	value, err := strconv.ParseBool(cmp.Or(r.values[name], "false"))
	if err != nil {
		r.addError("%s must be true or false, not %q", name, r.values[name])
	}
	return value
}

// readPairs reads a comma-separated list of a key, the separator and a value. Values may be secret, so no error quotes one.
func (r *environmentReader) readPairs(name, separator string) map[string]string {
	pairs := map[string]string{}
	for pair := range strings.FieldsFuncSeq(r.values[name], func(c rune) bool { return c == ',' }) {
		key, value, found := strings.Cut(pair, separator)
		if pairs[key] = value; !found {
			r.addError("%s must be a comma-separated list of key%svalue", name, separator)
		}
	}
	return pairs
}

// readAddress defaults to the loopback interface. It ignores a host name, because some shells and build tools export
// HOST for other purposes, and that must not expose the listener.
func (r *environmentReader) readAddress(hostName, portName, defaultPort string) string {
	host, port := cmp.Or(r.values[hostName], "127.0.0.1"), cmp.Or(r.values[portName], defaultPort)
	if _, err := netip.ParseAddr(strings.Trim(host, "[]")); err != nil && host != "localhost" {
		r.Warnings = append(r.Warnings, fmt.Sprintf("%s is ignored: %q is not an IP address", hostName, host))
		host = "127.0.0.1"
	}
	if _, err := strconv.ParseUint(port, 10, 16); err != nil {
		r.addError("%s must be a port number, not %q", portName, port)
	}
	return net.JoinHostPort(strings.Trim(host, "[]"), port)
}

func (r *environmentReader) readListeners() {
	options := &r.Options
	options.HTTP.Address = r.readAddress("HOST", "PORT", "8080")
	options.GRPC.Address = r.readAddress("GRPC_HOST", "GRPC_PORT", "8081")
	if path := r.values["GRPC_UDS"]; path != "" {
		options.GRPC.Address = "unix:" + path
	}
	host, _, _ := net.SplitHostPort(options.HTTP.Address)
	r.DefaultAdminAddress = net.JoinHostPort(host, "9090")
	if r.readBool("USE_PROMETHEUS") {
		options.AdminAddress = cmp.Or(r.values["PROMETHEUS_ADDR"], r.DefaultAdminAddress)
	}
	if r.readBool("GRPC_SERVER_USE_TLS") {
		options.GRPC.TLS = TLSFiles{
			Certificate: r.values["GRPC_SERVER_TLS_CERT"], Key: r.values["GRPC_SERVER_TLS_KEY"],
			CA: r.values["GRPC_CLIENT_TLS_CACERT"], PeerName: r.values["GRPC_CLIENT_TLS_SAN"],
		}
		if options.GRPC.TLS.Certificate == "" {
			r.addError("GRPC_SERVER_USE_TLS needs GRPC_SERVER_TLS_CERT and GRPC_SERVER_TLS_KEY")
		}
	}
	var err error
	age := cmp.Or(r.values["GRPC_MAX_CONNECTION_AGE"], "24h")
	if options.MaxConnectionAge, err = time.ParseDuration(age); err != nil || options.MaxConnectionAge < 0 {
		r.addError("GRPC_MAX_CONNECTION_AGE must be a duration such as 30m, not %q", age)
	}
}

func (r *environmentReader) readConfigSource() {
	options := &r.Options
	options.HealthyWithoutConfig = r.readBool("FORCE_START_WITHOUT_INITIAL_CONFIG")
	options.UnhealthyWithoutDomains = r.readBool("HEALTHY_WITH_AT_LEAST_ONE_CONFIG_LOADED")
	switch configType := cmp.Or(r.values["CONFIG_TYPE"], "FILE"); configType {
	case "FILE":
		if root, subdirectory := r.values["RUNTIME_ROOT"], r.values["RUNTIME_SUBDIRECTORY"]; root != "" || subdirectory != "" {
			options.RuntimeDirectory = filepath.Join(
				cmp.Or(root, "/srv/runtime_data/current"), subdirectory, cmp.Or(r.values["RUNTIME_APPDIRECTORY"], "config"))
		}
	case "GRPC_XDS_SOTW":
		options.XDS = &envoy.XDSOptions{
			Address:      cmp.Or(r.values["CONFIG_GRPC_XDS_SERVER_URL"], "localhost:18000"),
			NodeID:       cmp.Or(r.values["CONFIG_GRPC_XDS_NODE_ID"], "default"),
			NodeMetadata: r.readPairs("CONFIG_GRPC_XDS_NODE_METADATA", "="),
			Headers:      r.readPairs("CONFIG_GRPC_XDS_CLIENT_ADDITIONAL_HEADERS", ":"),
		}
		if r.readBool("CONFIG_GRPC_XDS_SERVER_USE_TLS") {
			files := TLSFiles{
				Certificate: r.values["CONFIG_GRPC_XDS_CLIENT_TLS_CERT"], Key: r.values["CONFIG_GRPC_XDS_CLIENT_TLS_KEY"],
				CA: r.values["CONFIG_GRPC_XDS_SERVER_TLS_CACERT"], PeerName: r.values["CONFIG_GRPC_XDS_SERVER_TLS_SAN"],
			}
			options.XDS.LoadTLSConfig = files.loadClientConfig
			if _, err := files.loadClientConfig(); err != nil {
				r.addError("CONFIG_GRPC_XDS_SERVER_USE_TLS: %w", err)
			}
		}
	default:
		r.addError("CONFIG_TYPE must be FILE or GRPC_XDS_SOTW, not %q", configType)
	}
}

func (r *environmentReader) readEnvoyOptions() {
	options := envoy.Options{
		ShadowMode: r.readBool("SHADOW_MODE"), QuotaMode: r.readBool("QUOTA_MODE"),
		MergeDomains: r.readBool("MERGE_DOMAIN_CONFIG"), CalendarMonths: r.readBool("USE_CALENDAR_MONTH_RATE_LIMIT"),
		ResponseHeaders: r.readHeaderNames("LIMIT_RESPONSE_HEADERS_ENABLED", "LIMIT_"),
		RequestHeaders:  r.readHeaderNames("LIMIT_REQUEST_HEADERS_ENABLED", "LIMIT_REQUEST_"),
	}
	if name := "STOP_CACHE_KEY_INCREMENT_WHEN_OVERLIMIT"; r.readBool(name) {
		options.Charging = envoy.ChargeNone
	} else if r.values[name] != "" {
		options.Charging = envoy.ChargeAll
	}
	r.Options.Envoy = options
}

func (r *environmentReader) readHeaderNames(switchName, prefix string) *envoy.HeaderNames {
	if !r.readBool(switchName) {
		return nil
	}
	return &envoy.HeaderNames{
		Limit:     cmp.Or(r.values[prefix+"LIMIT_HEADER"], "RateLimit-Limit"),
		Remaining: cmp.Or(r.values[prefix+"REMAINING_HEADER"], "RateLimit-Remaining"),
		Reset:     cmp.Or(r.values[prefix+"RESET_HEADER"], "RateLimit-Reset"),
	}
}
