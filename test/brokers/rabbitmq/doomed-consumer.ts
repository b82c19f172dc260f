import { NestFactory } from '@nestjs/core';
import { TypeOrmModule } from '@nestjs/typeorm';
import { IdempotencyModule } from 'nestjs-idempotency-keys';
import { moduleOf } from '../../support/app.js';
import { Charge } from '../../support/charge.entity.js';
import { consumer } from '../../support/scripted.consumer.js';

// A standalone microservice that acknowledges by hand, and is killed at the moment it is told.

const { databaseUrl, microservice, dies } = JSON.parse(process.argv[2]);
const dieIf = (moment) => moment === dies && process.kill(process.pid, 'SIGKILL');

const { controller } = consumer({
  async handler({ context, save }) {
    context.getChannelRef().ack(context.getMessage());
    await save();
    dieIf('before the commit');
  },
});

const root = moduleOf({
  imports: [
    TypeOrmModule.forRoot({ type: 'postgres', url: databaseUrl, entities: [Charge] }),
    TypeOrmModule.forFeature([Charge]),
    IdempotencyModule.forRoot({ onOutcome: () => dieIf('between commit and acknowledgement') }),
  ],
  controllers: [controller],
});
await (await NestFactory.createMicroservice(root, microservice)).listen();
