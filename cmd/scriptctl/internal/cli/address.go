package cli

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/url"
	"os"
	"regexp"
	"strings"

	"github.com/redis/go-redis/v9"
)

type deployment int

const (
	standalone deployment = iota // or a node of a cluster, which only the server can say
	cluster
	sentinel
)

// An address is what the user gave as --url, restated as go-redis reads it.
type address struct {
	deployment deployment
	url        url.URL
	// The TLS files, which go-redis's URLs cannot name.
	caFile, certificateFile, keyFile string
}

// No error quotes a URL that may be split at the wrong position, since any part of it could then be a password.
var errMalformedURL = errors.New("the Redis URL is malformed: write redis://host:port[/db], with any user:password@ " +
	"before the host, and percent-encode any / ? # % @ in a password")

var schemePattern = regexp.MustCompile(`^(?:(?:redis|valkey)(s?)(?:[+-](sentinel|cluster))?|(?:(?:redis|valkey)\+)?(unix))$`)

func parseAddress(text string) (*address, error) {
	text = strings.TrimSpace(text)
	scheme, rest, found := strings.Cut(text, "://")
	if !found {
		if scheme, rest = "redis", text; strings.HasPrefix(text, "/") {
			scheme = "unix"
		}
	}
	parts := schemePattern.FindStringSubmatch(strings.ToLower(scheme))
	if parts == nil {
		return nil, errors.New("the Redis URL must start with redis://, rediss://, valkey://, valkeys://, redis+sentinel:// or unix://")
	}
	// net/url takes only one host, so the list is cut out first.
	hostsEnd := strings.IndexAny(rest+"/", "/?#")
	hostsStart := strings.LastIndex(rest[:hostsEnd], "@") + 1
	parsed, err := url.Parse(cmp.Or(parts[3], "redis"+parts[1]) + "://" + rest[:hostsStart] + rest[hostsEnd:])
	isSocket := parts[3] != ""
	if err != nil || strings.Contains(rest, "#") || isSocket && hostsStart < hostsEnd || !isSocket && strings.Contains(rest[hostsEnd:], "@") {
		return nil, errMalformedURL
	}
	query, err := url.ParseQuery(parsed.RawQuery)
	if err != nil {
		return nil, errMalformedURL
	}
	addr := &address{url: *parsed, caFile: popParameter(query, "cacert"), certificateFile: popParameter(query, "cert"), keyFile: popParameter(query, "key")}
	if addr.caFile+addr.certificateFile+addr.keyFile != "" && parts[1] == "" {
		return nil, errors.New("cacert, cert and key need a URL for TLS, such as rediss://")
	}
	if !isSocket {
		if err := addr.setHosts(parts[2], strings.Split(rest[hostsStart:hostsEnd], ","), query); err != nil {
			return nil, err
		}
	}
	// Someone is waiting at a terminal, so a server that is down is reported at once.
	query.Set("dialer_retries", cmp.Or(query.Get("dialer_retries"), "1"))
	query.Set("context_timeout_enabled", "true")
	addr.url.RawQuery = query.Encode()
	return addr, nil
}

// setHosts sets the deployment and its hosts. kind is what the scheme says of it, if anything.
func (addr *address) setHosts(kind string, hosts []string, query url.Values) error {
	defaultPort := "6379"
	switch {
	case kind == "sentinel" || query.Has("master_name"):
		addr.deployment, defaultPort = sentinel, "26379"
	case kind == "cluster" || len(hosts) > 1 || query.Has("addr"):
		addr.deployment = cluster
	}
	for i, host := range hosts {
		parsed, err := url.Parse("//" + host)
		// StackExchange.Redis writes "host:6380,password=...", and that must not be looked up as a second host.
		if err != nil || host == "" && len(hosts) > 1 || strings.Contains(host, "=") {
			return errMalformedURL
		}
		host = net.JoinHostPort(cmp.Or(parsed.Hostname(), "localhost"), cmp.Or(parsed.Port(), defaultPort))
		if i == 0 {
			addr.url.Host = host
		} else {
			query.Add("addr", host)
		}
	}
	if kind != "sentinel" {
		return nil
	}
	// Here, as in Lettuce and Celery, the login is the master's. In go-redis's form it is the sentinels'.
	if !query.Has("master_name") {
		master, database, _ := strings.Cut(strings.TrimPrefix(addr.url.Path, "/"), "/")
		if master == "" {
			return errors.New("a Sentinel URL names the master: redis+sentinel://host:26379/MASTER")
		}
		query.Set("master_name", master)
		addr.url.Path = "/" + database
	}
	if password, given := addr.url.User.Password(); given {
		query.Set("username", addr.url.User.Username())
		query.Set("password", password)
	}
	addr.url.User = url.UserPassword(popParameter(query, "sentinel_username"), popParameter(query, "sentinel_password"))
	return nil
}

func popParameter(query url.Values, name string) string {
	defer query.Del(name)
	return query.Get(name)
}

// String says where the server is, and nothing of the login.
func (addr *address) String() string {
	if addr.url.Scheme == "unix" {
		return addr.url.Path
	}
	return strings.Join(append([]string{addr.url.Host}, addr.url.Query()["addr"]...), ",")
}

// newClient makes a go-redis client. It does no I/O but for the TLS files.
func (addr *address) newClient() (redis.UniversalClient, error) {
	switch addr.deployment {
	case sentinel:
		options, err := redis.ParseFailoverURL(addr.url.String())
		if err != nil {
			return nil, addr.sanitizeURLError(err)
		}
		return addr.applyTLSFiles(options.TLSConfig, func() redis.UniversalClient { return redis.NewFailoverClient(options) })
	case cluster:
		seeds, query := addr.url, addr.url.Query()
		if database := cmp.Or(popParameter(query, "db"), strings.Trim(seeds.Path, "/"), "0"); database != "0" {
			return nil, errors.New("a cluster has only database 0")
		}
		seeds.RawQuery = query.Encode()
		options, err := redis.ParseClusterURL(seeds.String())
		if err != nil {
			return nil, addr.sanitizeURLError(err)
		}
		return addr.applyTLSFiles(options.TLSConfig, func() redis.UniversalClient { return redis.NewClusterClient(options) })
	default:
		options, err := redis.ParseURL(addr.url.String())
		if err != nil {
			return nil, addr.sanitizeURLError(err)
		}
		return addr.applyTLSFiles(options.TLSConfig, func() redis.UniversalClient { return redis.NewClient(options) })
	}
}

// sanitizeURLError returns go-redis's error about a URL, unless that could quote part of a password.
func (addr *address) sanitizeURLError(err error) error {
	if _, quotesURL := errors.AsType[*url.Error](err); quotesURL || strings.Contains(addr.url.RawQuery, "password") {
		return errMalformedURL
	}
	return fmt.Errorf("the Redis URL is invalid: %s", strings.TrimPrefix(err.Error(), "redis: "))
}

// applyTLSFiles adds the TLS files to config before the client is made from it.
func (addr *address) applyTLSFiles(config *tls.Config, newClient func() redis.UniversalClient) (redis.UniversalClient, error) {
	if addr.caFile != "" {
		text, err := os.ReadFile(addr.caFile)
		if err != nil {
			return nil, fmt.Errorf("cacert: %w", err)
		}
		if config.RootCAs = x509.NewCertPool(); !config.RootCAs.AppendCertsFromPEM(text) {
			return nil, fmt.Errorf("cacert: %s contains no PEM certificate", addr.caFile)
		}
	}
	if addr.certificateFile+addr.keyFile != "" {
		identity, err := tls.LoadX509KeyPair(addr.certificateFile, cmp.Or(addr.keyFile, addr.certificateFile))
		if err != nil {
			return nil, fmt.Errorf("cert and key: %w", err)
		}
		config.Certificates = []tls.Certificate{identity}
	}
	return newClient(), nil
}
