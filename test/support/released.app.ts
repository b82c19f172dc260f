// One app for the release and for this checkout. It is copied into the release's folder, so it
// imports only packages, and uses only what the release has. Its handlers' names are in stored keys.
import 'reflect-metadata';
import { inspect } from 'node:util';
import {
  Body,
  Controller,
  Headers,
  HttpCode,
  HttpException,
  Inject,
  Module,
  Optional,
  Post,
  Res,
  StreamableFile,
  UploadedFiles,
  UseInterceptors,
} from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { EventPattern, MessagePattern, Payload, Transport } from '@nestjs/microservices';
import { AnyFilesInterceptor } from '@nestjs/platform-express';
import { TypeOrmModule } from '@nestjs/typeorm';
import { Exclude, Transform } from 'class-transformer';
import { IdempotencyModule, IdempotencyService, Idempotent } from 'nestjs-idempotency-keys';
import { RedisStore } from 'nestjs-idempotency-keys/redis';
import { of } from 'rxjs';
import { DataSource } from 'typeorm';

const { databaseUrl, redisUrl, options, messagePort } = JSON.parse(process.argv[2]);

const held = [];
let runs = 0;
const hold = () => new Promise((resume) => held.push(resume));

class Card {
  @Transform(({ value }) => value.slice(-4)) number = '4242424242424242';
  @Exclude() code = '737';
}

const RESULTS = {
  plain: { id: 7, note: 'é' },
  typed: { at: new Date(0), bytes: Buffer.from('a'), card: new Card() },
};

@Controller()
class Requests {
  constructor(
    @Inject(IdempotencyService) private idempotency,
    @Optional() @Inject(DataSource) private dataSource,
  ) {}

  /** Saves a charge, if there is a database. `x-hold` stops it `before` or `after` that. */
  @Post(['run', 'orders/:id/pay'])
  @Idempotent()
  async run(@Body() body, @Headers('x-hold') when) {
    runs++;
    const amount = body?.amount ?? 1;
    if (when === 'before') await hold();
    const insert = 'INSERT INTO charges (amount) VALUES ($1) RETURNING id';
    const rows = await this.dataSource?.query(insert, [amount]);
    if (when === 'after') await hold();
    return { id: rows?.[0].id, amount, derivedKey: this.idempotency.deriveKey('processor') };
  }

  @Post('fail')
  @Idempotent()
  fail(@Body() { status }) {
    runs++;
    throw status ? new HttpException({ reason: 'declined' }, status) : new Error('A bug');
  }

  @Post('nothing')
  @HttpCode(204)
  @Idempotent()
  nothing() {
    runs++;
  }

  @Post('upload')
  @UseInterceptors(AnyFilesInterceptor())
  @Idempotent()
  upload(@UploadedFiles() files) {
    runs++;
    return files.map(({ originalname, size }) => ({ originalname, size }));
  }

  @Post('download')
  @Idempotent()
  download(@Res({ passthrough: true }) response) {
    runs++;
    response.setHeader('Link', ['<a>', '<b>']);
    const disposition = 'attachment; filename="receipt.bin"';
    return new StreamableFile(Buffer.from([0, 10, 13, 0x80, 0xff]), { disposition });
  }

  /** Calls `run()` with the body as its request. Its payload gains what JSON cannot carry. */
  @Post('call')
  call(@Body() { result, ...request }) {
    const payload = request.payload && {
      ...request.payload,
      ...{ when: new Date(0), big: 1n, bytes: Buffer.from('a'), set: new Set([1]) },
    };
    return this.idempotency.run({ ...request, payload }, () => (runs++, result));
  }

  /** Answers with what its first step gave back. `x-fail` stops it in its second. */
  @Post('steps')
  @Idempotent()
  async steps(@Body() { result }, @Headers('x-fail') fails) {
    runs++;
    // A release that failed only here, on a result that it cannot read, would store a decline.
    const first = await this.idempotency
      .step('order', () => RESULTS[result])
      .catch(() => Promise.reject(new HttpException('Declined', 402)));
    const key = await this.idempotency.step('charge', ({ key }) =>
      fails ? Promise.reject(new Error('No answer')) : key,
    );
    return { first: inspect(first, { breakLength: Infinity }), key };
  }

  @Post('result')
  async result(@Body() { key, result }) {
    const work = () => (runs++, RESULTS[result]);
    const done = await this.idempotency.run({ consumer: 'ledger', key }, work);
    return { first: inspect(done.result, { breakLength: Infinity }) };
  }

  @Post('state')
  state() {
    return { runs, held: held.length };
  }

  @Post('resume')
  resume() {
    for (const resume of held.splice(0)) resume();
  }
}

const key = (context) => context.switchToRpc().getData().id;

@Controller()
class Messages {
  @MessagePattern('ask')
  @Idempotent({ key, consumer: 'Messages.ask' })
  ask(@Payload() { replies }) {
    runs++;
    return of(...replies);
  }

  @EventPattern('tell')
  @Idempotent({ key, consumer: 'mailer' })
  tell() {
    runs++;
  }
}

const store = redisUrl && new RedisStore(new (await import('ioredis')).Redis(redisUrl));

@Module({
  imports: [
    ...(databaseUrl ? [TypeOrmModule.forRoot({ type: 'postgres', url: databaseUrl })] : []),
    IdempotencyModule.forRoot({
      clientId: (context) => context.switchToHttp().getRequest().headers['x-client'],
      ...(store && { store }),
      ...options,
    }),
  ],
  controllers: [Requests, Messages],
})
class App {}

const app = await NestFactory.create(App, { logger: ['error', 'warn'] });
const host = '127.0.0.1';
app.connectMicroservice({ transport: Transport.TCP, options: { host, port: messagePort } });
await app.startAllMicroservices();
await app.listen(process.env.PORT, host);
