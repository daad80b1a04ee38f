package sluiceprometheus_test

import (
	"log"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/redis/go-redis/v9"

	sluiceprometheus "github.com/sluice/sluice/contrib/prometheus"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/ratelimit"
)

func Example() {
	collector := sluiceprometheus.NewCollector()
	prometheus.MustRegister(collector)
	client := loader.New(redis.NewClient(&redis.Options{Addr: "localhost:6379"}), loader.Observer(collector.Observe))
	limiter, err := ratelimit.New(client, "page", ratelimit.TokenBucket(5, time.Minute))
	if err != nil {
		log.Fatal(err)
	}
	http.Handle("/", ratelimit.Middleware(limiter)(http.FileServer(http.Dir("public"))))
	http.Handle("/metrics", promhttp.Handler())
	log.Fatal(http.ListenAndServe("localhost:8080", nil))
}
