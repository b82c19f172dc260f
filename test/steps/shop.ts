import { Controller, HttpException, Inject, Injectable, Post, Body } from '@nestjs/common';
import { IdempotencyService, Idempotent, Resumable } from 'nestjs-idempotency-keys';
import { DataSource } from 'typeorm';
import { startApp } from '../support/app.js';

export const declined = () => new HttpException({ reason: 'declined' }, 402);

/** The rows of an order that was paid, and of one that was declined and undone. */
export const PAID = ['order', 'stock', 'charge', 'booked'];
export const UNDONE = ['order', 'stock', 'charge', 'undo stock', 'undo order'];

/**
 * An app whose checkout is a `@Resumable()` method with two undos. Each part writes a row, and then
 * awaits `shop.at(part, order, key)`, which may watch, wait or throw. An amount of 402 is declined.
 */
export async function startShop({ name = 'checkout', route, ...config } = {}) {
  const shop = {
    at: () => {},
    /** Replaces the method's body, or the route's. */
    method: undefined,
    route: undefined,
    write: undefined,
  };

  @Injectable()
  class Checkout {
    constructor(
      @Inject(IdempotencyService) private idempotency,
      @Inject(DataSource) private dataSource,
    ) {
      shop.write = (part, order, key?) => this.write(part, order, key);
    }

    @(name ? Resumable(name) : () => {})
    async checkout(order, ...rest) {
      if (shop.method) return shop.method(order, ...rest);
      for (const part of ['order', 'stock']) {
        await this.idempotency.step(part, () => this.write(part, order), {
          undo: (result, { key }) => this.write(`undo ${result.part}`, order, key),
        });
      }
      await this.idempotency.step('charge', ({ key }) => this.write('charge', order, key));
      await this.write('booked', order);
      if (order.amount === 402) throw declined();
      return { paid: order.id, at: new Date(0) };
    }

    private async write(part, order, key?) {
      const reference = `${order.id}/${part}/${Math.random()}`;
      await this.dataSource.query('INSERT INTO charges (amount, reference) VALUES (1, $1)', [
        reference,
      ]);
      await shop.at(part, order, key);
      return { part };
    }
  }

  @Controller()
  class Orders {
    constructor(@Inject(Checkout) private service) {}

    @Post('orders')
    @Idempotent(route)
    async create(@Body() order) {
      if (shop.route) return shop.route(order, (...args) => this.service.checkout(...args));
      const { paid, at } = await this.service.checkout(order);
      return { paid, year: at.getUTCFullYear() };
    }
  }

  const t = await startApp({
    ...config,
    options: {
      resumeAfterMs: false,
      ...(config.store && { store: config.store() }),
      ...config.options,
    },
    controllers: [Orders, ...(config.controllers ?? [])],
    providers: [Checkout, ...(config.providers ?? [])],
  });
  return Object.assign(shop, t, {
    service: t.app.get(Checkout),
    order: (id, amount = 1) => t.post('/orders', orderOf(id, amount)),
    rows: async (id) =>
      (
        await t.sql(
          `SELECT split_part(reference, '/', 2) AS part FROM charges
           WHERE split_part(reference, '/', 1) = $1 ORDER BY id`,
          [id],
        )
      ).map(({ part }) => part),
    state: async (id) => (await t.idempotency.find(addressOf(id)))?.state,
    /** Leaves an order unfinished, by one failure at `point`. */
    async abandon(id, point = 'charge', amount = 1) {
      const { at } = shop;
      shop.at = (part) =>
        part === point ? Promise.reject(new Error('A passing fault')) : undefined;
      const { status } = await t.post('/orders', orderOf(id, amount));
      shop.at = at;
      if (status < 500) throw new Error(`The order was answered with ${status}`);
    },
  });
}

const started = [];

/** A shop for one test. Call `closeShops` after it. */
export async function oneShop(config?) {
  const shop = await startShop(config);
  started.push(shop);
  return shop;
}

export const closeShops = () => Promise.all(started.splice(0).map((shop) => shop.close()));

export const orderOf = (id, amount = 1) => ({
  key: id,
  body: { id, amount },
  headers: { host: 'api.test' },
});
export const addressOf = (key) => ({ clientId: 'alice', key });
