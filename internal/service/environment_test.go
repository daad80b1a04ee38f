package service_test

import (
	"strings"
	"testing"

	"github.com/sluice/sluice/internal/service"
)

func TestEnvironmentBuildsRedisURL(t *testing.T) {
	for variables, expected := range map[string]string{
		"":                     "",
		"REDIS_URL=redis:6379": "redis://redis:6379",
		"REDIS_URL=/run/redis.sock REDIS_AUTH=secret":                       "unix://:secret@/run/redis.sock",
		"REDIS_URL=rediss://ada:x@host/2 REDIS_AUTH=other":                  "rediss://ada:x@host/2",
		"REDIS_URL=a:1,b:2 REDIS_TYPE=CLUSTER REDIS_AUTH=ada:p@ss/":         "redis+cluster://ada:p%40ss%2F@a:1,b:2",
		"REDIS_URL=a:1 REDIS_TLS=true REDIS_TLS_CACERT=ca.pem":              "rediss://a:1?cacert=ca.pem",
		"REDIS_URL=main,a:1,b:2 REDIS_TYPE=sentinel REDIS_SENTINEL_AUTH=pw": "redis+sentinel://a:1,b:2?master_name=main&sentinel_password=pw&sentinel_username=",
	} {
		if environment, err := service.ReadEnvironment(strings.Fields(variables)); err != nil || environment.RedisURL != expected {
			t.Errorf("%s: URL %q and error %v, expected %q", variables, environment.RedisURL, err, expected)
		}
	}
}

func TestEnvironmentRefusesByName(t *testing.T) {
	for _, variable := range []string{
		"BACKEND_TYPE=memcache", "RESPONSE_DYNAMIC_METADATA=true", "REDIS_AWS_IAM_AUTH=1", "SHADOW_MODE=maybe", "PORT=tcp://x:1",
		"CONFIG_TYPE=HTTP", "REDIS_TYPE=sentinel", "REDIS_TYPE=ring", "GRPC_SERVER_USE_TLS=true", "GRPC_MAX_CONNECTION_AGE=1",
	} {
		name, _, _ := strings.Cut(variable, "=")
		if _, err := service.ReadEnvironment([]string{"REDIS_URL=a:1", variable}); err == nil || !strings.HasPrefix(err.Error(), name) {
			t.Errorf("%s: error %v", variable, err)
		}
	}
}

func TestEnvironmentWarnsAndDefaultsToLoopback(t *testing.T) {
	environment, err := service.ReadEnvironment(strings.Fields("HOST=workstation GRPC_PORT=9 USE_STATSD=true TRACING_ENABLED=false RUNTIME_ROOT=/data RUNTIME_SUBDIRECTORY=limits"))
	requireNoError(t, err)
	if options := environment.Options; options.HTTP.Address != "127.0.0.1:8080" || options.GRPC.Address != "127.0.0.1:9" || options.RuntimeDirectory != "/data/limits/config" {
		t.Errorf("options: %+v", options)
	}
	if warnings := environment.Warnings; len(warnings) != 2 || !strings.HasPrefix(warnings[0], "USE_STATSD") || !strings.HasPrefix(warnings[1], "HOST") {
		t.Errorf("warnings: %q", warnings)
	}
}
