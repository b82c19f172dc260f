import { Body, Controller, Inject, Post, Req, Res } from '@nestjs/common';
import { InjectRepository } from '@nestjs/typeorm';
import { IdempotencyService, Idempotent } from 'nestjs-idempotency-keys';
import { DataSource } from 'typeorm';
import { Charge } from './charge.entity.js';

/**
 * A controller whose handlers run whatever the test has put in `script.handler`, so that each test
 * shows its handler next to its expectations. Routes: `/run`, `/res` (with `@Res()`), `/passthrough`
 * and the undecorated `/plain`. `decorators` are applied to the protected routes.
 */
export function scripted(options, ...decorators) {
  const script = {
    runs: 0,
    handler: undefined,
    reset() {
      script.runs = 0;
      script.handler = ({ charges, body }) => charges.save({ amount: body?.amount ?? 1 });
    },
  };
  script.reset();
  const Protected = () => (target, name, descriptor) => {
    for (const decorate of [Idempotent(options), ...decorators]) decorate(target, name, descriptor);
  };

  @Controller()
  class Scripted {
    constructor(
      @InjectRepository(Charge) private charges,
      @Inject(DataSource) private dataSource,
      @Inject(IdempotencyService) private idempotency,
    ) {}

    @Post(['run', 'orders/:id/pay'])
    @Protected()
    run(@Body() body, @Req() request) {
      return this.play({ body, request });
    }

    @Post('res')
    @Protected()
    res(@Res() response) {
      return this.play({ response });
    }

    @Post('passthrough')
    @Protected()
    passthrough(@Res({ passthrough: true }) response) {
      return this.play({ response });
    }

    @Post('plain')
    plain(@Body() body) {
      return this.play({ body });
    }

    private play(request) {
      const { charges, dataSource, idempotency } = this;
      return script.handler({ ...request, charges, dataSource, idempotency, run: ++script.runs });
    }
  }
  return { script, controller: Scripted };
}
