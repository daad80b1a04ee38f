// This program makes one decision on the Redis server at the address in its argument, and prints the metrics.
package main

import (
	"context"
	"fmt"
	"log"
	"net/http/httptest"
	"os"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/redis/go-redis/v9"

	sluiceprometheus "github.com/sluice/sluice/contrib/prometheus"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/ratelimit"
)

func main() {
	collector := sluiceprometheus.NewCollector()
	prometheus.MustRegister(collector)
	client := loader.New(redis.NewClient(&redis.Options{Addr: os.Args[1]}), loader.Observer(collector.Observe))
	limiter, err := ratelimit.New(client, "page", ratelimit.TokenBucket(5, time.Minute))
	if err == nil {
		_, err = limiter.Allow(context.Background(), "ada")
	}
	if err != nil {
		log.Fatal(err)
	}
	page := httptest.NewRecorder()
	promhttp.Handler().ServeHTTP(page, httptest.NewRequest("GET", "/metrics", nil))
	fmt.Print(page.Body)
}
