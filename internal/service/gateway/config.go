package gateway

import (
	"time"

	"go.yaml.in/yaml/v4"

	"github.com/sluice/sluice/internal/yamlfile"
)

// fileConfig is the routes format, which docs/gateway.md describes.
type fileConfig struct {
	settings `yaml:",inline"`
	Routes   []yamlfile.Located[routeConfig] `yaml:"routes"`
}

// settings apply to the routes of all files.
type settings struct {
	TrustedProxies yamlfile.Located[stringList]    `yaml:"trusted_proxies"`
	ProxyHeader    yamlfile.Located[string]        `yaml:"proxy_header"`
	IPv6Prefix     yamlfile.Located[int]           `yaml:"ipv6_prefix"`
	Fields         yamlfile.Located[string]        `yaml:"fields"`
	RedisTimeout   yamlfile.Located[time.Duration] `yaml:"redis_timeout"`
	InstanceCount  yamlfile.Located[int]           `yaml:"instances"`
	RewritesHost   yamlfile.Located[bool]          `yaml:"rewrite_host"`
}

type routeConfig struct {
	Match       yamlfile.Located[string]            `yaml:"match"`
	Limits      []yamlfile.Located[limitConfig]     `yaml:"limits"`
	OnFailure   yamlfile.Located[string]            `yaml:"on_failure"`
	Room        yamlfile.Located[roomConfig]        `yaml:"room"`
	Idempotency yamlfile.Located[idempotencyConfig] `yaml:"idempotency"`
	DoubleClick yamlfile.Located[guardConfig]       `yaml:"double_click"`
}

type limitConfig struct {
	Name           string                       `yaml:"name"`
	Rule           yamlfile.Located[string]     `yaml:"rule"`
	By             yamlfile.Located[stringList] `yaml:"by"`
	Cost           yamlfile.Located[int64]      `yaml:"cost"`
	CountsFailures yamlfile.Located[bool]       `yaml:"count_failures"`
	IsShadow       bool                         `yaml:"shadow"`
	Ban            yamlfile.Located[banConfig]  `yaml:"ban"`
}

type banConfig struct {
	Threshold   int64         `yaml:"threshold"`
	Period      time.Duration `yaml:"period"`
	Duration    time.Duration `yaml:"duration"`
	MaxDuration time.Duration `yaml:"max_duration"`
}

type guardConfig struct {
	Name     string                       `yaml:"name"`
	By       yamlfile.Located[stringList] `yaml:"by"`
	Remember time.Duration                `yaml:"remember"`
	Wait     time.Duration                `yaml:"wait"`
	MaxBody  int                          `yaml:"max_body"`
}

type idempotencyConfig struct {
	guardConfig `yaml:",inline"`
	RequiresKey bool   `yaml:"require_key"`
	KeyHeader   string `yaml:"key_header"`
	MaxResponse int    `yaml:"max_response"`
}

type roomConfig struct {
	Name         string                          `yaml:"name"`
	SecretFiles  yamlfile.Located[stringList]    `yaml:"secret_file"`
	Capacity     int                             `yaml:"capacity"`
	Rate         int                             `yaml:"rate"`
	RatePeriod   time.Duration                   `yaml:"rate_period"`
	MaxQueue     int                             `yaml:"max_queue"`
	Session      time.Duration                   `yaml:"session"`
	MaxSession   time.Duration                   `yaml:"max_session"`
	ClaimWindow  time.Duration                   `yaml:"claim_window"`
	MaxAway      time.Duration                   `yaml:"max_away"`
	OpensAt      yamlfile.Located[string]        `yaml:"opens_at"`
	Title        string                          `yaml:"title"`
	PageFile     yamlfile.Located[string]        `yaml:"page_file"`
	HomePath     string                          `yaml:"home_path"`
	CookieDomain string                          `yaml:"cookie_domain"`
	JoinLimits   []yamlfile.Located[limitConfig] `yaml:"join_limits"`
}

// A stringList is a list of strings, or one string in place of it.
type stringList []string

// UnmarshalYAML implements yaml.Unmarshaler.
func (l *stringList) UnmarshalYAML(node *yaml.Node) error {
	if node.Kind == yaml.ScalarNode {
		*l = stringList{node.Value}
		return nil
	}
	return node.Load((*[]string)(l))
}
