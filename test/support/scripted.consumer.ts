import { Controller, Inject } from '@nestjs/common';
import { Ctx, EventPattern, MessagePattern, Payload } from '@nestjs/microservices';
import { InjectRepository } from '@nestjs/typeorm';
import { IdempotencyService, Idempotent } from 'nestjs-idempotency-keys';
import { Charge } from './charge.entity.js';
import { startApp } from './app.js';
import { TcpProxy } from './tcp-proxy.js';

/**
 * A consumer whose handler runs `handler`, by default saving one charge. `options` go to
 * `@Idempotent()`, which `null` leaves out. With `replies`, it is a `@MessagePattern()` handler.
 */
export function consumer(config = {}) {
  const { name = 'Billing', pattern = 'charge', options, decorators = [], scope } = config;
  const script = { runs: 0, handler: config.handler ?? (({ save }) => save()) };

  @Controller({ scope })
  class Scripted {
    constructor(
      @InjectRepository(Charge) private charges,
      @Inject(IdempotencyService) private idempotency,
    ) {}

    @((config.replies ? MessagePattern : EventPattern)(pattern))
    handle(@Payload() data, @Ctx() context) {
      const save = () => this.charges.save({ amount: data?.amount ?? 1 });
      const { idempotency } = this;
      return script.handler({ data, context, save, idempotency, run: ++script.runs });
    }
  }
  Object.defineProperty(Scripted, 'name', { value: name });
  const descriptor = Object.getOwnPropertyDescriptor(Scripted.prototype, 'handle');
  const own = options === null ? [] : [Idempotent({ consumer: `${name}.handle`, ...options })];
  for (const decorate of [...own, ...decorators]) {
    decorate(Scripted.prototype, 'handle', descriptor);
  }
  return Object.assign(script, { controller: Scripted });
}

/** A handler that saves a charge, and then throws if the amount is 13. */
export async function failsOn13({ save, data }) {
  await save();
  if (data.amount === 13) throw new Error('Unlucky');
}

/** A handler that saves a charge, and then throws on its first run. */
export async function failsOnce({ save, run }) {
  const charge = await save();
  if (run === 1) throw new Error('The first run fails');
  return charge;
}

const started = [];

/** A hybrid app for one test. Call `closeConsumers` in `afterEach`. */
export async function startConsumers(microservice, consumers, config = {}) {
  const deadLetters = [];
  const onDeadLetter = (error, context) =>
    deadLetters.push({
      reason: error.code ?? error.message,
      data: context.switchToRpc().getData(),
    });
  const t = await startApp({
    ...config,
    controllers: [...consumers.map(({ controller }) => controller), ...(config.controllers ?? [])],
    options: { onDeadLetter, ...config.options },
    async setUp(app) {
      await config.setUp?.(app);
      app.connectMicroservice(microservice, config.hybrid);
      await app.startAllMicroservices();
    },
  });
  started.push(t);
  return { ...t, deadLetters, types: () => t.outcomes.map(({ type }) => type) };
}

const proxies = [];

export async function closeConsumers() {
  await Promise.all(started.splice(0).map((t) => t.close()));
  await Promise.all(proxies.splice(0).map((proxy) => proxy.stop()));
}

/** A database with the tests' tables, and no consumer yet. */
export async function preparedDatabase() {
  const t = await startApp();
  await t.close();
  return t.database;
}

/** A database that is away from `proxy.refuse()` until `proxy.accept()`. */
export async function unreliableDatabase() {
  const database = await preparedDatabase();
  const proxy = await TcpProxy.start(database.url);
  proxies.push(proxy);
  return { proxy, database: { ...database, url: proxy.url } };
}

/** Makes the next commit that saves a charge fail, after the handler has returned. */
export function failNextCommit(t) {
  return t.sql(`
    CREATE SEQUENCE commits;
    CREATE FUNCTION fail_once() RETURNS trigger LANGUAGE plpgsql AS $$
      BEGIN IF nextval('commits') = 1 THEN RAISE 'The commit fails'; END IF; RETURN NULL; END $$;
    CREATE CONSTRAINT TRIGGER fail_once AFTER INSERT ON charges INITIALLY DEFERRED
      FOR EACH ROW EXECUTE FUNCTION fail_once()`);
}
