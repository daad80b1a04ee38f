package sluicegocron_test

import (
	"context"
	"log"
	"os"
	"os/signal"

	"github.com/go-co-op/gocron/v2"
	"github.com/redis/go-redis/v9"

	sluicegocron "github.com/sluice/sluice/contrib/gocron"
	"github.com/sluice/sluice/loader"
)

func ExampleNewLocker() {
	client := loader.New(redis.NewClient(&redis.Options{Addr: "localhost:6379"}))
	scheduler, err := gocron.NewScheduler(gocron.WithDistributedLocker(sluicegocron.NewLocker(client, "cron")))
	if err != nil {
		log.Fatal(err)
	}
	task := gocron.NewTask(func() { log.Print("sending invoices") })
	if _, err := scheduler.NewJob(gocron.CronJob("0 * * * *", false), task, gocron.WithName("invoices")); err != nil {
		log.Fatal(err)
	}
	scheduler.Start()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	<-ctx.Done()
	log.Println(scheduler.Shutdown())
}

func ExampleNewElector() {
	client := loader.New(redis.NewClient(&redis.Options{Addr: "localhost:6379"}))
	elector := sluicegocron.NewElector(client, "cron")
	scheduler, err := gocron.NewScheduler(gocron.WithDistributedElector(elector))
	if err != nil {
		log.Fatal(err)
	}
	task := gocron.NewTask(func() { log.Print("sending invoices") })
	if _, err := scheduler.NewJob(gocron.CronJob("0 * * * *", false), task, gocron.WithName("invoices")); err != nil {
		log.Fatal(err)
	}
	scheduler.Start()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	<-ctx.Done()
	log.Println(scheduler.Shutdown(), elector.Close(context.Background()))
}
