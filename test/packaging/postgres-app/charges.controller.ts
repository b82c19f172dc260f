import {
  Body,
  ConflictException,
  Controller,
  ParseIntPipe,
  Post,
  Res,
  UploadedFile,
  UseInterceptors,
} from '@nestjs/common';
import { MessagePattern, Payload, Transport } from '@nestjs/microservices';
import { FileInterceptor } from '@nestjs/platform-express';
import { InjectRepository } from '@nestjs/typeorm';
import { Idempotent } from 'nestjs-idempotency-keys';
import { DataSource, Repository } from 'typeorm';
import { Charge } from './charge.entity.js';

interface Reply {
  status(code: number): Reply;
  header(name: string, value: string): Reply;
  send(body: unknown): void;
}

@Controller()
export class ChargesController {
  constructor(
    @InjectRepository(Charge) private readonly charges: Repository<Charge>,
    private readonly dataSource: DataSource,
  ) {}

  @Post('charges')
  @Idempotent()
  charge(@Body('amount', ParseIntPipe) amount: number) {
    return this.charges.save({ amount });
  }

  @Post('every-way')
  @Idempotent()
  async writeEveryWay(@Body('thenThrow') thenThrow: boolean) {
    await Promise.all([1, 2].map((amount) => this.charges.save({ amount })));
    await Promise.allSettled(
      [3, 4, 5].map((amount) =>
        this.dataSource.transaction(async (manager) => {
          await manager.save(Charge, { amount });
          if (amount === 4) throw new Error('Undoes this inner transaction alone');
        }),
      ),
    );
    await this.charges.createQueryBuilder().insert().values({ amount: 6 }).execute();
    await this.dataSource.query('INSERT INTO charges (amount) VALUES (7)');
    const runner = this.dataSource.createQueryRunner();
    await runner.startTransaction();
    await runner.manager.save(Charge, { amount: 8 });
    await runner.commitTransaction();
    await runner.release();

    const written = await this.charges.count();
    if (thenThrow) throw new ConflictException({ written });
    return written;
  }

  @Post('by-hand')
  @Idempotent()
  async answerByHand(@Res() reply: Reply) {
    const { id } = await this.charges.save({ amount: 1 });
    reply.status(202).header('x-charge', String(id)).send('accepted');
  }

  @Post('uploads')
  @Idempotent()
  @UseInterceptors(FileInterceptor('receipt'))
  upload(@UploadedFile() receipt: { size: number }) {
    return this.charges.save({ amount: receipt.size });
  }

  @MessagePattern('charge', Transport.TCP)
  @Idempotent({ consumer: 'charges', key: (context) => context.switchToRpc().getData().id })
  async consume(@Payload() { amount }: { amount: number }) {
    const charge = await this.charges.save({ amount });
    if (amount < 0) throw new Error('Negative amount');
    return charge;
  }
}
