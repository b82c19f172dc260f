// The recipes of docs/jobs.md as an app. It stops for good at the point that HOLD names.
import 'reflect-metadata';
import { Controller, Get, Module } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { TypeOrmModule } from '@nestjs/typeorm';
import { IdempotencyModule, IdempotencyService } from 'nestjs-idempotency-keys';
import PgBoss from 'pg-boss';
import { mergeMap } from 'rxjs';
import { Invoice } from '../../docs/snippets/consumers.js';
import { JobsModule } from '../../docs/snippets/job-queue.js';
import { Payment, PaymentsController } from '../../docs/snippets/outbox.js';
import { Report, ReportsController, ReportWriter } from '../../docs/snippets/polling.js';

const { DATABASE_URL, HOLD, PORT } = process.env;
const state = { held: 0, workerRuns: 0 };

const holdAt = (point) => (value) =>
  point === HOLD ? new Promise(() => state.held++) : Promise.resolve(value);

@Controller()
class State {
  @Get('state')
  state() {
    return state;
  }
}

async function write(ownerId) {
  if (ownerId === 'unlucky') throw new Error('This report cannot be written');
  return `For ${ownerId}`;
}

const entities = [Payment, Invoice, Report];

@Module({
  imports: [
    TypeOrmModule.forRoot({ type: 'postgres', url: DATABASE_URL, entities, synchronize: true }),
    TypeOrmModule.forFeature(entities),
    IdempotencyModule.forRoot(),
    JobsModule,
  ],
  controllers: [PaymentsController, ReportsController, State],
  providers: [{ provide: ReportWriter, useValue: { write } }],
})
class App {}

const app = await NestFactory.create(App, { logger: ['error'] });
app.use((request, _, next) => ((request.user = { id: request.headers['x-client'] }), next()));
app.useGlobalInterceptors({
  intercept: (context, next) =>
    context.getClass() === State ? next.handle() : next.handle().pipe(mergeMap(holdAt('request'))),
});

const idempotency = app.get(IdempotencyService);
const run = idempotency.run.bind(idempotency);
idempotency.run = (request, work) =>
  run(request, () => (state.workerRuns++, work().then(holdAt('worker')))).then(holdAt('committed'));

const boss = app.get(PgBoss);
const work = boss.work;
boss.work = (queue, handler) => work(queue, { pollingIntervalSeconds: 0.5 }, handler);

await app.listen(PORT, '127.0.0.1');
