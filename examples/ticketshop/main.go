// Ticketshop sells the seats of one concert, with a waiting room, a rate limit on signing in, a lock
// on each seat and an idempotent checkout.
//
// It runs on an embedded server, or on the server or cluster in REDIS_URL, which any number of instances may share.
package main

import (
	"context"
	"errors"
	"flag"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/sluicetest"
)

func main() {
	settings := config{passwordRounds: 600_000, claimWindow: 20 * time.Second}
	address := flag.String("listen", "127.0.0.1:8080", "the address to serve on")
	flag.IntVar(&settings.capacity, "capacity", 2, "how many visitors may be in the shop at once")
	flag.StringVar(&settings.proxy, "proxy", "", "the address or network of a load balancer whose X-Forwarded-For counts")
	isCluster := flag.Bool("cluster", false, "REDIS_URL names a node of a Redis Cluster")
	flag.Parse()
	if err := serveShop(*address, *isCluster, settings); err != nil {
		log.Fatal(err)
	}
}

func connectRedis(url string, isCluster bool) (redis.UniversalClient, error) {
	options, err := redis.ParseURL(url)
	if err != nil {
		return nil, errors.New("REDIS_URL is not like redis://host:6379") // the parser's own error may quote a password
	}
	if !isCluster {
		return redis.NewClient(options), nil
	}
	return redis.NewClusterClient(&redis.ClusterOptions{
		Addrs: []string{options.Addr}, Username: options.Username, Password: options.Password, TLSConfig: options.TLSConfig,
	}), nil
}

func serveShop(address string, isCluster bool, settings config) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()

	url := os.Getenv("REDIS_URL")
	if url == "" {
		embedded, err := sluicetest.Start()
		if err != nil {
			return err
		}
		defer embedded.Close()
		url = embedded.URL()
		log.Print("REDIS_URL is not set, so sales are kept in memory")
	}
	rdb, err := connectRedis(url, isCluster)
	if err != nil {
		return err
	}
	defer rdb.Close()

	shop, err := openShop(ctx, rdb, settings)
	if err != nil {
		return err
	}
	defer shop.sluice.Close()
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return err
	}
	log.Printf("the shop is open at http://%s", listener.Addr())

	server, failed := &http.Server{Handler: shop, ReadTimeout: 10 * time.Second}, make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
		stop()
		return server.Shutdown(context.Background()) // lets checkouts finish
	}
}
