import 'reflect-metadata';
import { Body, Controller, Injectable, Module, Post } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import {
  IdempotencyModule,
  IdempotencyService,
  Idempotent,
  Resumable,
} from 'nestjs-idempotency-keys';

/** An app whose routes call `handle(body, idempotency)`. `/plain` has no decorator. */
export async function listen({ options, handle, providers = [], logger = false, port = 0 }) {
  @Injectable()
  class Operations {
    @Resumable('operation')
    async run(body) {
      return handle(body);
    }
  }

  @Controller()
  class Routes {
    constructor(
      private readonly idempotency: IdempotencyService,
      private readonly operations: Operations,
    ) {}

    @Post('run')
    @Idempotent()
    run(@Body() body) {
      return handle(body, this.idempotency);
    }

    @Post('serializable')
    @Idempotent({ isolationLevel: 'SERIALIZABLE' })
    serializable(@Body() body) {
      return handle(body, this.idempotency);
    }

    @Post('resumable')
    @Idempotent()
    resumable(@Body() body) {
      return this.operations.run(body);
    }

    @Post('plain')
    plain(@Body() body) {
      return handle(body, this.idempotency);
    }
  }

  @Module({
    imports: [IdempotencyModule.forRoot({ clientId: 'shop', timeoutMs: 30_000, ...options })],
    controllers: [Routes],
    providers: [Operations, ...providers],
  })
  class Root {}

  const app = await NestFactory.create(Root, { logger, abortOnError: false });
  await app.listen(port, '127.0.0.1').catch(async (error) => {
    await app.close().catch(() => {});
    throw error;
  });
  return app;
}
