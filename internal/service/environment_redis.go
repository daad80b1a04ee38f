package service

import (
	"cmp"
	"net/url"
	"os"
	"strings"
)

// readRedisURL combines REDIS_URL, which envoyproxy/ratelimit takes as a list of addresses or a socket path, with the
// variables for topology, login and TLS. A value that is a URL already keeps its own settings, and gains the others.
func (r *environmentReader) readRedisURL() {
	address := strings.TrimSpace(r.values["REDIS_URL"])
	if address == "" {
		return
	}
	scheme, location, isURL := strings.Cut(address, "://")
	if !isURL {
		if scheme, location = "redis", address; strings.HasPrefix(address, "/") {
			scheme = "unix"
		}
	}
	query := url.Values{}
	if r.readBool("REDIS_TLS") {
		if scheme == "redis" || scheme == "valkey" {
			scheme += "s"
		} else if !strings.HasPrefix(scheme, "rediss") && !strings.HasPrefix(scheme, "valkeys") {
			r.addError("REDIS_TLS cannot be applied to a REDIS_URL of type %s", scheme)
		}
		for parameter, name := range map[string]string{"cacert": "REDIS_TLS_CACERT", "cert": "REDIS_TLS_CLIENT_CERT", "key": "REDIS_TLS_CLIENT_KEY"} {
			if path := r.values[name]; path != "" {
				query.Set(parameter, path)
			}
		}
	}
	switch topology := strings.ToLower(cmp.Or(r.values["REDIS_TYPE"], "single")); topology {
	case "single":
	case "cluster":
		if !strings.HasSuffix(scheme, topology) {
			scheme += "+cluster"
		}
	case "sentinel":
		masterName, sentinels, hasSentinels := strings.Cut(location, ",")
		if isURL || !hasSentinels {
			r.addError("REDIS_TYPE=sentinel needs REDIS_URL in the form MASTER,HOST:PORT,...")
		}
		scheme, location = scheme+"+sentinel", sentinels
		query.Set("master_name", masterName)
		if login := parseLogin(r.values["REDIS_SENTINEL_AUTH"]); login != nil {
			password, _ := login.Password()
			query.Set("sentinel_username", login.Username())
			query.Set("sentinel_password", password)
		}
	default:
		r.addError("REDIS_TYPE must be single, cluster or sentinel, not %q", topology)
	}
	if login := parseLogin(r.readRedisAuth()); login != nil && !strings.Contains(location, "@") {
		location = login.String() + "@" + location
	}
	r.RedisURL = scheme + "://" + location
	if len(query) > 0 && strings.Contains(location, "?") {
		r.RedisURL += "&" + query.Encode()
	} else if len(query) > 0 {
		r.RedisURL += "?" + query.Encode()
	}
}

func (r *environmentReader) readRedisAuth() string {
	path := r.values["REDIS_AUTH_FILE"]
	if path == "" {
		return r.values["REDIS_AUTH"]
	}
	content, err := os.ReadFile(path)
	if err != nil {
		r.addError("REDIS_AUTH_FILE: %w", err)
	}
	return strings.TrimRight(string(content), "\r\n")
}

// parseLogin reads "password" or "user:password". It returns nil for an empty text.
func parseLogin(text string) *url.Userinfo {
	if text == "" {
		return nil
	}
	if user, password, hasUser := strings.Cut(text, ":"); hasUser {
		return url.UserPassword(user, password)
	}
	return url.UserPassword("", text)
}
